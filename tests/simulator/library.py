"""The simulated driver as a libcuda.so.1, for a standalone package, which opens the driver itself."""

import contextlib
import ctypes
from unittest import mock

from inductor_ext.inductor import triton_kernels
from inductor_ext.wrappers import build

from . import driver

_WORDS = ", ".join(f"long w{n}" for n in range(8))
_FORWARD = "int (*{0}_is)(...); int {0}(" + _WORDS + ") {{ return {0}_is(" + _WORDS.replace("long ", "") + "); }}"


@contextlib.contextmanager
def installed(folder):
    """It runs the kernels that are compiled meanwhile. The process cannot use a real driver afterwards."""
    simulated, record = driver.Driver(), triton_kernels._record
    names = [name + suffix for name in dir(simulated) if name.startswith("cu") for suffix in ("", "_v2")]
    (folder / "driver.cpp").write_text('extern "C" {' + "\n".join(map(_FORWARD.format, names)) + "}")
    build.run_compiler(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.cpp", "-o", "driver.so"], folder=folder)

    def note(name, device, compiled, params, *more):
        simulated.kernels[compiled.image] = compiled, params
        return record(name, device, compiled, params, *more)

    def start():
        library = ctypes.CDLL(str(folder / "driver.so"))
        for name in names:
            ctypes.c_void_p.in_dll(library, f"{name}_is").value = simulated.symbol(name)
        return simulated

    with mock.patch.object(triton_kernels, "_record", note):
        yield start
    assert not simulated.faults, "\n".join(simulated.faults)
