"""NVIDIA GPUs."""

import ctypes
import functools
import importlib.util
from pathlib import Path

import torch


def driver_include() -> Path:
    """The driver's header comes with Triton's wheel, so no toolkit is needed."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ImportError("inductor_ext needs the package 'triton' to run on a GPU", name="triton")
    return Path(spec.origin).parent / "backends" / "nvidia" / "include"


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver_symbol(name: str) -> int:
    return ctypes.cast(_driver()[name], ctypes.c_void_p).value or 0


def start() -> ctypes.CDLL:
    """Initialises the device, and returns torch's library for it."""
    torch.cuda.init()
    return ctypes.CDLL("libtorch_cuda.so")
