"""A compiled graph inside torch's precompiled artifacts, which are loaded with no Dynamo graph to compile again."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext

from ..errors import OverrideError
from ..overrides.fingerprint import Fingerprint
from ..overrides.registry import find_op
from ..overrides.selection import Selector
from . import frames, keys, overlaps, store, variants, workers
from .request import Request


def is_wanted() -> bool:
    return bool(torch._functorch.config.bundled_autograd_cache or torch._dynamo.config.caching_precompile)


def _meaning(request: Request, ops: tuple[str, ...]) -> str:
    selector = Selector(request.state())
    request.start(selector)
    return selector.digest + Fingerprint(*map(find_op, ops)).digest


@dataclasses.dataclass(frozen=True)
class Record:
    request: Request
    compiled: bytes
    misfits: overlaps.Check | None
    ops: tuple[str, ...]  # the custom ones
    meaning: str
    machine: str
    shared: dict[str, bytes | None]  # the adapter and the runtime, so that loading needs no compiler

    @staticmethod
    def of(request: Request, compiled: Any, misfits: overlaps.Check | None, ops: tuple[str, ...]) -> "Record":
        shared = {name: workers.cache().read(name) for name in store.shared_names("cuda" in request.kinds)}
        meaning, machine = _meaning(request, ops), keys.machine(request.kinds)
        return Record(request, pickle.dumps(compiled), misfits, ops, meaning, machine, shared)

    def check(self) -> None:
        if keys.machine(self.request.kinds) != self.machine:
            raise RuntimeError("this graph was precompiled for another processor, GPU, torch or inductor_ext")
        if _meaning(self.request, self.ops) != self.meaning:
            raise OverrideError(
                "this graph was precompiled with other overrides, options or custom ops: restore them, or compile again"
            )

    def load(self) -> Callable[..., Any]:
        self.check()
        frames.load_exact_guards()
        for name, data in self.shared.items():
            if data and workers.cache().read(name) is None:
                workers.cache().write(name, data)
        function = store.function_of(pickle.loads(self.compiled))
        checked = variants.Variants.stamp()

        def call(*args: Any) -> Any:
            nonlocal checked
            if checked != (stamp := variants.Variants.stamp()):
                self.check()
                checked = stamp
            if self.misfits and self.misfits(args):
                raise RuntimeError("this graph was precompiled for mutated inputs that overlap others in another way")
            return function(*args)

        return call


class Precompiled(SerializableCallable):
    """What `aot_compile` asks a backend for."""

    def __init__(self, function: Callable[..., Any], record: Record) -> None:
        self.function, self.record = function, record

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Precompiled") -> bytes:
        return pickle.dumps(fn.record)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        record = pickle.loads(data)
        return cls(record.load(), record)


class _Backend(BackendCacheArtifact[Any]):
    """What `caching_precompile` stores."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Dynamo compiles anew if it cannot unpickle an entry. It does not recover from a later error."""
        self.__dict__.update(state)
        self.content.check()

    def after_deserialization(self) -> Callable[..., Any]:
        return self.content.load()


def offer(graph: Any, function: Callable[..., Any], record: Record) -> Precompiled:
    if backend_id := getattr(graph, "_backend_id", None):
        PrecompileContext.record_artifact(_Backend(backend_id, record))
    return Precompiled(function, record)
