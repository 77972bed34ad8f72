"""Builds and starts the native parts that all graphs share: the torch adapter and the GPU runtime."""

import concurrent.futures
import ctypes
import functools
import importlib.util
import os
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import devices, status
from ..errors import require_triton
from ..wrappers import build
from ..wrappers.cache import Cache
from . import workers
from .pool import RecordingPool

_ADAPTER = Path(__file__).parent / "adapter"


def _build_adapter(cache: Cache) -> Path:
    root = Path(torch.__file__).parent
    headers = [f"-isystem{root / 'include'}", f"-isystem{sysconfig.get_path('include')}"]
    libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl"]
    flags = ["-std=c++20", "-O1", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", "-w", *headers, *libraries]
    versions = (torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"))
    return build.build_once(
        cache, "adapter.so", _ADAPTER / "module.cpp", flags, build.sources_digest(_ADAPTER), *versions
    )


def _build_runtime(cache: Cache) -> Path:
    gpu = devices.gpu()
    return build.build_runtime(cache, gpu.build_flags(), gpu.translation)


_builds: dict[Callable[[Cache], Path], concurrent.futures.Future[Path]] = {}
os.register_at_fork(after_in_child=_builds.clear)


def _building(make: Callable[[Cache], Path]) -> concurrent.futures.Future[Path]:
    return workers.once(_builds, make, make, workers.cache())


def prepare(gpu: bool) -> None:
    """Starts the builds, so that they overlap with lowering."""
    if not adapter.cache_info().currsize:
        _building(_build_adapter)
    if gpu and not _runtime.cache_info().currsize:
        require_triton("a GPU")
        _building(_build_runtime)


def shared_libraries(gpu: bool) -> list[Path]:
    builds = [_building(make) for make in (_build_adapter, _build_runtime)[: 1 + gpu]]
    return [each.result() for each in builds]


@functools.cache
def adapter() -> types.ModuleType:
    spec = importlib.util.spec_from_file_location("inductor_ext_adapter", _building(_build_adapter).result())
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    status.counter_sources[:] = [module.counters]
    return module


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(os.fspath(_building(_build_runtime).result()))


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def start_gpu() -> None:
    torch.cuda.init()
    gpu = devices.gpu()
    library = ctypes.CDLL(gpu.torch_library)
    services = types.SimpleNamespace(driver_symbol=gpu.driver_symbol, new_pool=RecordingPool)
    adapter().start_gpu(services, address(library.aoti_torch_get_current_cuda_stream), library._handle)


def gpu_loader() -> int:
    start_gpu()
    return address(_runtime().ix_load)
