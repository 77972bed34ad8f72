"""The simulated driver, answering to HIP's names, argument layouts and limits."""

import ctypes
import re
import types

from . import driver

_UINT = 0xFFFFFFFF  # the upper half of a register that holds an `unsigned` is undefined


class _NodeParams(ctypes.Structure):
    _fields_ = [
        ("block", ctypes.c_uint * 3),
        ("extra", ctypes.c_size_t),
        ("function", ctypes.c_size_t),
        ("grid", ctypes.c_uint * 3),
        ("arguments", ctypes.c_size_t),
        ("shared", ctypes.c_uint),
    ]


class Driver(driver.Driver):
    def __init__(self):
        super().__init__()
        self.asked_for = set()

    def symbol(self, name):
        if name == "current_stream":
            return super().symbol(name)
        assert name.startswith("hip")
        self.asked_for.add(name)
        if name == "hipGetErrorString":
            self._error_text = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(
                lambda _: ctypes.addressof(driver.ERROR_TEXT)
            )
            return ctypes.cast(self._error_text, ctypes.c_void_p).value
        twin = "cuStreamCreate" if name == "hipStreamCreateWithFlags" else "cu" + name.removeprefix("hip")
        return super().symbol(name if hasattr(self, name) else twin)

    @staticmethod
    def count_parameters(compiled):
        return len(re.findall(rb"\.value_kind.(?:global_buffer|by_value)", compiled.image))

    def cuModuleGetFunction(self, result, module, name):
        super().cuModuleGetFunction(result, module, name)
        function = self.objects[ctypes.c_size_t.from_address(result).value]
        assert b"amdhsa.kernels" in function.compiled.image
        function.shared_limit = 64 << 10  # with no opting in

    def hipModuleLaunchKernel(self, function, x, y, z, threads, one, other, shared, stream, arguments, extra):
        x, y, z, threads, one, other, shared = (each & _UINT for each in (x, y, z, threads, one, other, shared))
        assert not extra and x * threads <= _UINT and threads <= 1024
        self.enqueue(
            stream, self._launch(function, driver.Dimensions((x, y, z), (threads, one, other), shared), arguments)
        )

    def cuGraphExecKernelNodeSetParams(self, executable, node, params):
        given = _NodeParams.from_address(params)
        assert not given.extra
        self.repoint(
            executable, node, types.SimpleNamespace(function=given.function, size=given, arguments=given.arguments)
        )
