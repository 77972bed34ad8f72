"""A compiled graph as the Python module that Inductor's caches store, and the way back from it to a function."""

import base64
import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..codegen import program as p
from ..wrappers import build
from . import cpu_kernels, foreign, host, workers

# Inductor keeps its modules for good. `call` is made on request so that only the compiled graph holds it, and its
# recordings and arena go when that does.
_MODULE = """\
from inductor_ext.inductor.artifact import Artifact

artifact = Artifact(**{fields!r})


def __getattr__(name):
    if name != "call":
        raise AttributeError(name)
    return artifact.load(globals())
"""


@dataclasses.dataclass(frozen=True)
class Loaded:
    artifact: "Artifact"
    unwrapped: Callable[..., Any]


_loaded: contextvars.ContextVar[list[Loaded]] = contextvars.ContextVar("loaded")


@contextlib.contextmanager
def watch_loads() -> Iterator[list[Loaded]]:
    """Collects what is loaded meanwhile, whether it was compiled or came from a cache."""
    token = _loaded.set([])
    try:
        yield _loaded.get()
    finally:
        _loaded.reset(token)


@dataclasses.dataclass(frozen=True)
class Artifact:
    source: str
    uses_gpu: bool
    gpu_images: tuple[str, ...]
    cpu_sources: tuple[str, ...]
    constants: tuple[str, ...]  # the program's last inputs, by their names in the module
    # Set if the graph can be called without AOTAutograd's wrapper: the inputs whose version that would have bumped.
    versioned_inputs: tuple[int, ...] | None

    @staticmethod
    def of(program: p.Program, source: str, constants: list[str], versioned: tuple[int, ...] | None) -> "Artifact":
        return Artifact(
            source=source,
            uses_gpu=bool(program.gpus),
            gpu_images=tuple(base64.b64encode(kernel.binary).decode() for kernel in program.gpu_kernels),
            cpu_sources=tuple(kernel.source for kernel in program.cpu_kernels),
            constants=tuple(constants),
            versioned_inputs=versioned,
        )

    def module_text(self) -> str:
        return _MODULE.format(fields=vars(self))

    def load(self, namespace: Mapping[str, Any]) -> Callable[[list[Any]], Any]:
        cpu_addresses = cpu_kernels.start_building(self.cpu_sources)
        if "inductor_ext::native" in self.source:
            foreign.start()
        library = build.build_wrapper(workers.cache(), self.source)
        boxed, unwrapped = host.adapter().load(
            os.fsencode(library),
            tuple(namespace[name] for name in self.constants),
            cpu_addresses(),
            tuple(map(base64.b64decode, self.gpu_images)),
            host.gpu_loader() if self.uses_gpu else 0,
            self.versioned_inputs or (),
        )
        _loaded.get([]).append(Loaded(self, unwrapped))
        return boxed
