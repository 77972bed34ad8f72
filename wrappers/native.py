"""Builds a user's native kernel."""

import dataclasses
import os
from pathlib import Path

from . import build
from .cache import Cache, digest

_ENTRY = """
extern "C" __attribute__((visibility("default"))) void ix_kernel(ix::detail::NativeCall& call, int required) {{
  ix::detail::invoke({function}, call, required);
}}
"""


@dataclasses.dataclass(frozen=True)
class NativeSource:
    source: str
    function: str
    language: str
    file: str  # what error messages call the source
    replay: bool

    @property
    def key(self) -> str:
        return digest(self.source, self.function, self.language, self.file)


sources: dict[str, NativeSource] = {}  # by key: a cached graph names its kernels, and loads them when it first runs


def build_kernel(
    cache: Cache,
    kernel: NativeSource,
    vendor: str | None = None,
    arch: str = "",
    translation: build.Translation | None = None,
) -> Path:
    """`vendor` is the path of nvcc or hipcc, for a source that needs one."""
    suffix, flags = _dialect(vendor and os.path.basename(vendor), arch)
    program = ["env", "HIP_PLATFORM=amd", vendor] if vendor else []  # hipcc defers to nvcc if it finds one
    key = digest(build.platform_digest(), kernel.key, _ENTRY, *flags, translation.key if translation else "")

    def make(output: Path) -> None:
        from ..codegen import cpp

        text = "#include <hip/hip_runtime.h>\n" if suffix == "hip" else ""
        text += f"#include <inductor_ext/native.h>\n#line 1 {cpp.string(kernel.file)}\n"
        text += translation.apply(kernel.source) if translation else kernel.source
        path = cache.text(f"native-{key}.{suffix}", text + _ENTRY.format(function=kernel.function))
        build.run_compiler(["-std=c++17", "-O3", "-shared", *flags, f"-I{build.INCLUDE}", path, "-o", output], program)

    return cache.file(f"native-{key}.so", make)


def _dialect(compiler: str | None, arch: str) -> tuple[str, list[str]]:
    position_independent = ["-fPIC", "-fvisibility=hidden"]
    if compiler == "nvcc":
        return "cu", [f"-arch={arch}", f"-Xcompiler={','.join(position_independent)}"]
    if compiler == "hipcc":
        return "hip", [f"--offload-arch={arch}", *position_independent]
    return "cpp", position_independent
