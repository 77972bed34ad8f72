"""Makes Inductor lower for a GPU or a processor that this machine need not have."""

import contextlib
import dataclasses
import platform
import re
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import device_interface
from torch._inductor import config, cpu_vec_isa, utils
from torch._inductor.runtime.hints import DeviceProperties

from ..errors import OptionError, nearest
from .values import gpu_name

# Processors, threads on each, and the shared memory that one program may use, in KB.
_GPUS = {
    "sm_80": (108, 2048, 163),
    "sm_86": (84, 1536, 99),
    "sm_89": (128, 1536, 99),
    "sm_90": (132, 2048, 227),
    "sm_100": (148, 2048, 227),
    "sm_120": (170, 1536, 99),
    "gfx90a": (104, 2048, 64),
    "gfx942": (304, 2048, 64),
    "gfx950": (256, 2048, 64),
}
_PROCESSORS = {"avx2": cpu_vec_isa.VecAVX2, "avx512": cpu_vec_isa.VecAVX512}


def present_gpu(device: Any = None) -> str | None:
    return gpu_name(device) if torch.cuda.is_available() else None


def present_processor() -> str:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in _PROCESSORS else platform.machine()


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    is_absent_gpu: bool = False

    @staticmethod
    def parse(text: Any) -> "Target":
        name = re.sub(r"[\s_.-]", "", str(text).lower()).partition(":")[0]
        name = re.sub(r"^(?:sm|compute)?(\d+)a?$", r"sm_\1", name)
        here = {"cpu": present_processor()}
        if name in ("cuda", "gpu") or (name not in (*_GPUS, *_PROCESSORS, *here) and name == present_gpu()):
            here[name] = present_gpu() or ""
        if name not in (*_GPUS, *_PROCESSORS) and not here.get(name):
            known = [*_GPUS, *_PROCESSORS, "cpu"]
            raise OptionError(
                f"there is no target {text!r} here: it is one of {', '.join(known)}.{nearest(name, known)}"
            )
        name = here.get(name, name)
        return Target(name, name in _GPUS and name != present_gpu())

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith(("sm_", "gfx"))

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @contextlib.contextmanager
    def vector_unit(self) -> Iterator[list[str]]:
        """Keeps CPU kernels to the instructions that the name promises. Gives those as /proc/cpuinfo spells them."""
        kind = _PROCESSORS.get(present_processor() if self.is_gpu else self.name)
        if kind is None:
            yield []
            return
        isa = kind()
        with (
            mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [isa]),
            mock.patch.object(kind, "__bool__", lambda _: True),
            config.patch({"cpp.simdlen": isa.bit_width()}),
        ):
            yield [flag.removeprefix("-m") for flag in isa.build_arch_flags().split()]


def properties(name: str) -> Any:
    """As `torch.cuda.get_device_properties` would give them."""
    (processors, threads, shared), is_amd = _GPUS[name], name.startswith("gfx")
    major, minor = (9, int(name[4])) if is_amd else divmod(int(name[3:]), 10)
    return types.SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=major,
        minor=minor,
        multi_processor_count=processors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=threads,
        max_threads_per_block=1024,
        warp_size=64 if is_amd else 32,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block=(shared if is_amd else 48) << 10,
        shared_memory_per_multiprocessor=(shared + (not is_amd)) << 10,
        **({} if is_amd else {"shared_memory_per_block_optin": shared << 10}),
    )


def _answer(value: Any) -> Any:
    return staticmethod(lambda *args, **kwargs: value)


def _forget_the_gpu() -> None:
    """Inductor remembers what it has learnt of the device."""
    utils.clear_caches()
    for owner in (DeviceProperties, utils, torch.utils._triton):
        for name in vars(owner):
            getattr(getattr(owner, name, None), "cache_clear", int)()


@contextlib.contextmanager
def pretending(name: str) -> Iterator[None]:
    """Meanwhile fake "cuda" tensors are lowered for that GPU, and nothing is timed or folded on a real one."""
    import triton
    from triton.backends.compiler import GPUTarget

    gpu, is_amd = properties(name), name.startswith("gfx")
    target = GPUTarget("hip", name, 64) if is_amd else GPUTarget("cuda", int(name[3:]), 32)

    class Interface(device_interface.CudaInterface):
        get_device_properties, get_compute_capability = _answer(gpu), _answer(target.arch)
        is_available = is_bf16_supported = is_triton_capable = _answer(True)
        current_device, device_count, raise_if_triton_unavailable = _answer(0), _answer(1), _answer(None)

        class Worker:
            get_device_properties, current_device, set_device = _answer(gpu), _answer(0), _answer(None)

    device_interface.init_device_reg()
    answers = {"get_device_properties": gpu, "current_device": 0, "is_initialized": False}
    with (
        mock.patch.dict(device_interface.device_interfaces, {"cuda": Interface, "cuda:0": Interface}),
        mock.patch.multiple(torch.cuda, **{key: _answer(value).__func__ for key, value in answers.items()}),
        mock.patch.object(torch.cuda, "device", lambda _: contextlib.nullcontext()),
        mock.patch.object(torch.version, "hip", (torch.version.hip or "7.1.0") if is_amd else None),
        mock.patch.object(triton.runtime.driver, "_active", types.SimpleNamespace(get_current_target=lambda: target)),
        config.patch(shape_padding=False, joint_graph_constant_folding=False),
    ):
        _forget_the_gpu()
        try:
            yield
        finally:
            _forget_the_gpu()
