"""Compiled graphs in the cache folder, and in `torch.compiler.save_cache_artifacts`."""

import contextlib
import dataclasses
import logging
import os
import pickle
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheArtifact
from torch._inductor.utils import BoxedBool
from torch.compiler._cache import CacheArtifactManager

from ..errors import OptionError
from ..wrappers.cache import Cache, sealed, unsealed
from . import aliases, host, workers
from .artifact import Code

log = logging.getLogger(__name__)

_VARIANTS = 8  # entries under one key, which differ in their guards
_LIMIT_VARIABLE, _DEFAULT_LIMIT = "INDUCTOR_EXT_CACHE_SIZE", "4 GB"
_PARCEL = "inductor_ext-"


def size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE, "").strip() or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d+\.?\d*)\s*([kmgt]?)(i?b)?", text.lower().replace("_", ""))
    if not match:
        raise OptionError(f"{_LIMIT_VARIABLE} cannot be {text!r}: it must be a size, such as 500MB or 4GB")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def function_of(compiled: Any) -> Callable[..., Any]:
    """`compiled` is the Code of a graph that needs no wrapper, or else AOTAutograd's record of its wrappers."""
    if isinstance(compiled, Code):
        return compiled.unwrapped
    context = torch._guards.TracingContext(torch._subclasses.FakeTensorMode())
    with torch._guards.tracing(context), aliases.corrected():
        settings = {"cudagraphs": BoxedBool(False), "boxed_forward_device_index": None}
        boxed = compiled.wrap_post_compile([], compiled.sanitized_aot_config, settings)
    return lambda *args: boxed(list(args))


@dataclasses.dataclass(frozen=True)
class _Parcel(AOTAutogradCacheArtifact):
    """One of our files, read only if the artifacts are saved.

    It travels as one of AOTAutograd's, because a process that loads artifacts may not have imported this package yet.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "content":
            return sealed(workers.cache().read(self.key.removeprefix(_PARCEL)) or b"")
        return super().__getattribute__(name)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Parcel) and self.key == other.key


def _offer(*names: str) -> None:
    for parcel in (_Parcel(_PARCEL + name, b"") for name in names):
        if parcel not in CacheArtifactManager._seen_artifacts:
            CacheArtifactManager._seen_artifacts.add(parcel)
            CacheArtifactManager._new_cache_artifacts[parcel.type()].append(parcel)


def unpack_parcels(cache: Cache) -> None:
    """Takes in what `torch.compiler.load_cache_artifacts` has left."""
    for folder in workers.cache_folder().with_name("aotautograd").glob(f"{_PARCEL}*"):
        with contextlib.suppress(OSError):
            for file in folder.iterdir():
                if file.stat().st_uid == os.geteuid() and (data := unsealed(file)):
                    cache.write(folder.name.removeprefix(_PARCEL), data)
        shutil.rmtree(folder, ignore_errors=True)


def _symbols(examples: Sequence[Any]) -> list[torch.SymInt]:
    return [each for each in examples if isinstance(each, torch.SymInt) and each.node.hint is not None]


def guards_of(examples: Sequence[Any]) -> str | None:
    """What compiling has assumed of the dynamic sizes."""
    if not (symbols := _symbols(examples)):
        return None
    shape_env = symbols[0].node.shape_env
    return shape_env.produce_guards_expression(symbols, guards=shape_env.get_pruned_guards(symbols))


def _install(guards: str | None, examples: Sequence[Any]) -> bool:
    """Evaluating guards on the symbols installs them, so they are tried on the symbols' values first."""
    symbols = _symbols(examples)
    return guards is None or all(
        symbols[0].node.shape_env.evaluate_guards_expression(guards, values)
        for values in ([each.node.hint for each in symbols], symbols)
    )


def _names(key: str) -> list[str]:
    return [f"graph-{key}-{index}.pickle" for index in range(_VARIANTS)]


def load(key: str, examples: Sequence[Any]) -> Any:
    """What was saved under the key for such sizes, or None."""
    cache = workers.cache()
    for name in _names(key):
        if data := cache.read(name):
            guards, payload, uses_gpu = pickle.loads(data)
            if _install(guards, examples):
                try:
                    compiled = pickle.loads(payload)
                except (pickle.UnpicklingError, ImportError, AttributeError) as error:  # it names a class that is gone
                    log.info("%s cannot be loaded: %s", name, error)
                    continue
                _offer(name, *shared_names(uses_gpu))
                return compiled
    return None


def shared_names(uses_gpu: bool) -> list[str]:
    return [Path(each).name for each in host.shared_libraries(uses_gpu)]


def save(key: str, guards: str | None, compiled: Any, uses_gpu: bool) -> None:
    try:
        payload = pickle.dumps(compiled)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        log.info("a graph cannot be cached: %s", error)
        return
    cache, names = workers.cache(), _names(key)
    free = (name for name in names if not (data := cache.read(name)) or pickle.loads(data)[0] == guards)
    name = next(free, names[-1])
    cache.write(name, pickle.dumps((guards, payload, uses_gpu)))
    _offer(name, *shared_names(uses_gpu))
