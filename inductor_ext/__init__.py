"""A `torch.compile` backend: `torch.compile(model, backend="inductor_ext")`.

Importing this package loads neither torch's compiler nor Triton, and starts no device.
"""

from . import overrides, profiler, standalone
from .errors import FallbackError, FallbackReason, OptionError, OverrideError, PackageError
from .explain import explain
from .native import NativeKernel, native_kernel
from .options import config
from .overrides.registry import aot_enabled, override, set_aot_enabled
from .package import aoti_compile_and_package, aoti_load_package
from .status import counters, fallbacks

__all__ = [
    "FallbackError",
    "FallbackReason",
    "NativeKernel",
    "OptionError",
    "OverrideError",
    "PackageError",
    "aot_enabled",
    "aoti_compile_and_package",
    "aoti_load_package",
    "config",
    "counters",
    "explain",
    "fallbacks",
    "native_kernel",
    "override",
    "overrides",
    "profiler",
    "set_aot_enabled",
    "standalone",
]
