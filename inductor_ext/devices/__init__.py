"""What differs between kinds of device: one module each, whose `DEVICE` is one of the three classes here.

A module is imported at the first graph that has a tensor on its device. A device with none is left to stock Inductor.
"""

import ctypes
import dataclasses
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import require_triton
from ..wrappers.build import Translation


@dataclasses.dataclass(frozen=True)
class Host:
    """Runs on our wrapper with no driver."""


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Runs Triton kernels from our wrapper, through a driver."""

    triton_backend: str  # the folder in Triton's wheel that has the driver's headers
    torch_library: str
    driver_library: str
    standalone_library: str  # the driver, in a process with no torch
    records_library_ops: bool
    flags: tuple[str, ...] = ()
    translation: Translation | None = None  # of the runtime, which is written for CUDA

    def build_flags(self) -> list[str]:
        return [f"-isystem{require_triton('a GPU') / 'backends' / self.triton_backend / 'include'}", *self.flags]

    def driver_symbol(self, name: str) -> int:
        return ctypes.cast(ctypes.CDLL(self.driver_library)[name], ctypes.c_void_p).value or 0


@dataclasses.dataclass(frozen=True)
class Delegate:
    """Has its vendor's own compiler. `start` returns that, as a Dynamo backend."""

    start: Callable[[], Callable[..., Any]]


def find(device_type: str) -> Host | Gpu | Delegate | None:
    name = {"cuda": "rocm" if torch.version.hip else "cuda", "meta": "cpu"}.get(device_type, device_type)
    return importlib.import_module(f".{name}", __name__).DEVICE if name in _modules() else None


@functools.cache
def _modules() -> set[str]:
    return {file.stem for file in Path(__file__).parent.glob("[!_]*.py")}


def gpu() -> Gpu:
    """The kind that this build of torch calls "cuda"."""
    found = find("cuda")
    assert isinstance(found, Gpu)
    return found
