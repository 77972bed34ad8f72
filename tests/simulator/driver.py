"""A CUDA driver that checks what it is asked, and does it at once on the CPU."""

import collections
import contextlib
import ctypes
import dataclasses
import itertools
import re
import threading
import traceback
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from . import interpreter

ERROR_TEXT = ctypes.create_string_buffer(b"simulated failure")
_CONTEXT = 0xC0
_CARVEOUT = 9


class Dimensions(ctypes.Structure):
    _fields_ = [("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint)]


class _LaunchConfig(ctypes.Structure):
    _fields_ = [("size", Dimensions), ("stream", ctypes.c_size_t)]


class _NodeParams(ctypes.Structure):
    _fields_ = [("function", ctypes.c_size_t), ("size", Dimensions), ("arguments", ctypes.c_size_t)]


def _store(address, value, kind=ctypes.c_size_t):
    kind.from_address(address).value = value


@dataclasses.dataclass
class Function:
    compiled: Any
    params: list
    shared_limit: int = 48 << 10


@dataclasses.dataclass
class Launch:
    function: Function
    grid: tuple
    arguments: list

    def is_beside(self):
        return any(p.name == "beside" and raw[0] for p, raw in zip(self.function.params, self.arguments, strict=False))

    def __call__(self):
        interpreter.run(self.function.compiled, self.function.params, self.arguments, self.grid)


class Driver:
    def __init__(self):
        self.kernels = {}  # binary -> what it was compiled from
        self.faults = []  # misuse by the code under test
        self.calls = collections.Counter()
        self.failing = set()  # entry points that report an error
        self.objects = {}
        self.memory = {}  # what a standalone package has taken
        self.captures = {}  # stream -> nodes so far
        self.executables = set()
        self.unordered = set()  # nodes that wait for no other
        self.early = set()  # nodes that may start before the last one ends
        self.launched_on = []
        self._thread = threading.local()
        self._handles = itertools.count(0x1000, 8)
        self._callbacks = {}
        self._running = threading.RLock()

    def symbol(self, name):
        """Every argument of the driver's is an integer or a pointer."""
        method = getattr(self, re.sub(r"_v\d$", "", name))

        def call(*args):
            self.calls[method.__name__] += 1
            if method.__name__ in self.failing:
                return 1
            try:
                method(*args)
            except Exception:
                self.faults.append(traceback.format_exc())
                return 1
            return 0

        arity = method.__code__.co_argcount - 1
        self._callbacks[name] = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * arity)(call)
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def _new(self, value):
        handle = next(self._handles)
        self.objects[handle] = value
        return handle

    @property
    def stream(self):
        return getattr(self._thread, "stream", 0)

    @contextlib.contextmanager
    def on_stream(self, stream):
        previous, self._thread.stream = self.stream, stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def enqueue(self, stream, work):
        if stream in self.captures:
            self.captures[stream].append(self._new(work))
            return
        self.launched_on.append(stream)
        with self._running, _disable_current_modes(), torch.no_grad():
            work()

    def current_stream(self, device, result):
        _store(result, self.stream)

    def cuGetErrorString(self, error, result):
        _store(result, ctypes.addressof(ERROR_TEXT))

    def cuDeviceGet(self, result, ordinal):
        _store(result, 0, ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, result, device):
        _store(result, _CONTEXT)

    def cuCtxGetCurrent(self, result):
        _store(result, getattr(self._thread, "context", 0))

    def cuCtxSetCurrent(self, context):
        self._thread.context = context

    def cuModuleLoadData(self, result, image):
        assert self._thread.context == _CONTEXT
        (binary,) = (each for each in self.kernels if _starts_with(image, each))
        assert binary.startswith(b"\x7fELF")
        _store(result, self._new(self.kernels[binary]))

    def cuModuleGetFunction(self, result, module, name):
        compiled, params = self.objects[module]
        assert ctypes.string_at(name).decode() == compiled.metadata.name
        _store(result, self._new(Function(compiled, params)))

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute & 0xFFFFFFFF != _CARVEOUT:
            self.objects[function].shared_limit = value & 0xFFFFFFFF

    def cuTensorMapEncodeTiled(self):
        raise NotImplementedError

    @staticmethod
    def count_parameters(compiled):
        return compiled.image.count(b"\x04\x17\x0c\x00" + bytes(4))  # the attribute EIATTR_KPARAM_INFO

    def _launch(self, handle, size, arguments):
        function = self.objects[handle]
        metadata = function.compiled.metadata
        assert all(size.grid) and max(size.grid[1:]) <= 65535
        assert list(size.block) == [metadata.target.warp_size * metadata.num_warps, 1, 1]
        assert metadata.shared == size.shared <= function.shared_limit
        # The binary, not our record of it, says how many parameters there are.
        count = self.count_parameters(function.compiled)
        assert count == len(function.params) + 2
        raw = [ctypes.string_at(pointer, 8) for pointer in (ctypes.c_size_t * count).from_address(arguments)]
        source = function.compiled.source
        for param, value in zip(function.params, raw, strict=False):
            promised = source.attrs.get((source.fn.arg_names.index(param.name),), [])
            assert ["tt.divisibility", 16] not in promised or value[0] % 16 == 0, f"{param.name} is not aligned"
        return Launch(function, tuple(size.grid), raw)

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        assert self._thread.context == _CONTEXT
        config = _LaunchConfig.from_address(config)
        self.enqueue(config.stream, self._launch(function, config.size, arguments))

    def cuInit(self, flags):
        pass

    def cuMemPoolCreate(self, result, properties):
        _store(result, self._new("pool"))

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert self.objects[pool] == "pool"

    def cuMemPoolTrimTo(self, pool, size):
        pass

    def cuMemAllocFromPoolAsync(self, result, size, pool, stream):
        self.cuMemHostAlloc(result, size, 0)

    def cuMemHostAlloc(self, result, size, flags):
        memory = torch.full((size,), 0xFF, dtype=torch.uint8)
        self.memory[memory.data_ptr()] = memory
        _store(result, memory.data_ptr())

    def cuMemFreeAsync(self, address, stream):
        del self.memory[address]

    def cuMemFreeHost(self, address):
        del self.memory[address]

    def cuMemcpyAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def cuMemsetD8Async(self, target, value, size, stream):
        ctypes.memset(target, value & 0xFF, size)

    def cuStreamSynchronize(self, stream):
        pass

    def cuCtxSynchronize(self):
        assert self._thread.context == _CONTEXT

    def cuStreamCreate(self, result, flags):
        assert flags & 1, "a blocking stream would wait for the default one"
        _store(result, self._new("stream"))

    def cuStreamIsCapturing(self, stream, result):
        _store(result, stream in self.captures, ctypes.c_int)

    def cuStreamBeginCapture(self, stream, mode):
        assert self.objects.get(stream) == "stream" and stream not in self.captures
        self.captures[stream] = []

    def cuStreamGetCaptureInfo(self, stream, status, identifier, graph, dependencies, count):
        self._thread.last = ctypes.c_size_t(self.captures[stream][-1])
        _store(dependencies, ctypes.addressof(self._thread.last))
        _store(count, 1)

    def cuStreamEndCapture(self, stream, result):
        _store(result, self._new(self.captures.pop(stream)))

    def cuGraphCreate(self, result, flags):
        _store(result, self._new([]))

    def cuGraphAddKernelNode(self, result, graph, dependencies, count, params):
        given, nodes = _NodeParams.from_address(params), self.objects[graph]
        assert list((ctypes.c_size_t * count).from_address(dependencies)) == nodes[-1:][:count]
        nodes.append(self._new(self._launch(given.function, given.size, given.arguments)))
        self.unordered.update(nodes[-1:] if len(nodes) > 1 and not count else ())
        _store(result, nodes[-1])

    def cuGraphAddDependencies(self, graph, first, second, edge, count):
        pair = [ctypes.c_size_t.from_address(each).value for each in (first, second)]
        assert pair == self.objects[graph][-2:] and ctypes.string_at(edge, 3) == b"\1\0\1"
        self.unordered.remove(pair[1])
        self.early.add(pair[1])

    def cuGraphGetNodes(self, graph, nodes, count):
        _store(count, len(self.objects[graph]))

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        assert self.unordered.isdisjoint(self.objects[graph])
        handle = self._new({node: self.objects[node] for node in self.objects[graph]})
        self.executables.add(handle)
        _store(result, handle)

    def cuGraphExecKernelNodeSetParams(self, executable, node, params):
        self.repoint(executable, node, _NodeParams.from_address(params))

    def repoint(self, executable, node, params):
        nodes = self.objects[executable]
        assert node in self.objects, "the graph that the node is from was destroyed"
        assert nodes[node].function is self.objects[params.function]
        nodes[node] = self._launch(params.function, params.size, params.arguments)

    def cuGraphLaunch(self, executable, stream):
        """Launches that are side by side run last first, which is the order most likely to show a race."""
        assert stream not in self.captures
        groups = []
        for node, work in self.objects[executable].items():
            groups.append([work, *(groups.pop() if node in self.early and work.is_beside() else ())])
        for work in itertools.chain(*groups):
            self.enqueue(stream, work)

    def cuGraphExecDestroy(self, executable):
        self.executables.remove(executable)
        del self.objects[executable]

    def cuGraphDestroy(self, graph):
        for node in self.objects.pop(graph):
            del self.objects[node]


def _starts_with(address, binary):
    """Reads on only while the bytes agree, since the image's length is unknown."""
    return all(
        ctypes.string_at(address + at, len(part)) == part
        for at in range(0, len(binary), 64)
        if (part := binary[at : at + 64])
    )


class Pool(TorchDispatchMode):
    """Records library ops as a real capture does: bound for good to the addresses that they had."""

    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def begin(self, stream):
        self.scope = contextlib.ExitStack()
        self.scope.enter_context(self.driver.on_stream(stream))
        self.scope.enter_context(self)

    def end(self):
        self.scope.close()
        return 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))

        def again():
            for kept, new in zip(
                *map(torch.utils._pytree.tree_leaves, (results, op(*args, **(kwargs or {})))), strict=True
            ):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        self.driver.enqueue(self.driver.stream, again)
        return results
