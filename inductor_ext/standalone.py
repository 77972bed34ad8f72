"""Runs a standalone package with no torch: DLPack in, and DLPack out."""

import contextlib
import ctypes
import importlib.util
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import PackageError
from .package import archive
from .package.signature import Signature

_Pointer, _Size = ctypes.c_void_p, ctypes.c_size_t
_CPU, _CUDA = 1, 2
_NAME, _OLD_NAME = b"dltensor_versioned", b"dltensor"
_TENSOR_AT = 32  # in a DLManagedTensorVersioned


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", _Pointer),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", _Pointer),
        ("byte_offset", ctypes.c_uint64),
    )


def _python(name: str, result: Any, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *types)((name, ctypes.pythonapi))


_is_named = _python("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_address = _python("PyCapsule_GetPointer", _Pointer, ctypes.py_object, ctypes.c_char_p)


def _described(capsule: Any) -> _DLTensor:
    """It is only borrowed, so the capsule must outlive its use."""
    is_versioned = _is_named(capsule, _NAME)
    return _DLTensor.from_address(_address(capsule, _NAME if is_versioned else _OLD_NAME) + _TENSOR_AT * is_versioned)


def _capsule_of(value: Any, stream: int, label: str) -> Any:
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{label} should be a tensor that has __dlpack__, but is a {type(value).__name__}")
    kind = value.__dlpack_device__()[0]
    given = {} if kind in (_CPU, 3) else {"stream": stream or int(kind == _CUDA)}  # CUDA's default stream is called 1
    try:
        return value.__dlpack__(**given, max_version=(1, 0))
    except TypeError:
        return value.__dlpack__(**given)


class Tensor:
    """What a model returns. Give it to any `from_dlpack`, or back to a model."""

    def __init__(self, model: "Model", managed: int, stream: int) -> None:
        self._model, self._managed, self._stream = model, managed, stream
        self._described = _DLTensor.from_address(managed + _TENSOR_AT)
        weakref.finalize(self, model.release, managed).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._described.shape[: self._described.ndim])

    def cpu(self) -> "Tensor":
        """A copy on the host, for `numpy.from_dlpack`."""
        return self._model.copy(self, to_host=True, stream=self._stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._described.device[0], self._described.device[1]

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if dl_device not in (None, self.__dlpack_device__()) or copy:
            raise BufferError("a standalone tensor is shared where it lies: call cpu() for a copy on the host")
        if self._described.device[0] != _CPU and stream not in (-1, self._stream, *([None, 1] * (not self._stream))):
            archive.checked(self._model.synchronize(self._model.instance.handle, self._stream))
        python = (
            ctypes.cast(ctypes.pythonapi.PyCapsule_New, _Pointer),
            ctypes.cast(ctypes.pythonapi.PyCapsule_IsValid, _Pointer),
        )
        pointer = ctypes.cast(ctypes.pythonapi.PyCapsule_GetPointer, _Pointer)
        return self._model.share(self._managed, bool(max_version and max_version[0] >= 1), *python, pointer)


def _find_cublas() -> None:
    """pip puts it where the system's loader does not look."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder).glob("*/lib/libcublas.so.*"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))


class Model:
    """Several threads may call it at once."""

    def __init__(self, package: archive.Archive, name: str, device: int) -> None:
        model = package.model(name)
        if not package.manifest["standalone"]:
            raise PackageError(f"{package.path} needs torch: use aoti_load_package, or build it with standalone=True")
        if {"aten::mm", "aten::bmm"} & set(model["ops"]):
            _find_cublas()
        self.instance, self.signature = archive.Instance(package, name, device), Signature(model)
        function, library = self.instance.function, self.instance.library
        self._run = function("ix_run", _Pointer, _Pointer, _Size, _Pointer, _Size, _Pointer)
        self._copy = function("ix_copy", _Pointer, _Pointer, ctypes.c_int, _Pointer, _Pointer)
        self.synchronize = function("ix_synchronize", _Pointer, _Pointer)
        self.release = ctypes.CFUNCTYPE(None, _Pointer)(("ix_release", library))
        self.share = ctypes.PYFUNCTYPE(ctypes.py_object, _Pointer, ctypes.c_bool, *[_Pointer] * 3)(
            ("ix_capsule", library)
        )

    def run(self, tensors: Sequence[Any], stream: int = 0) -> list[Tensor | None]:
        """Takes and returns flat tensors, on a stream given by its handle."""
        names = map(self.signature.tensor_name, range(len(tensors)))
        capsules = [_capsule_of(each, stream, f"input {name}") for each, name in zip(tensors, names, strict=True)]
        inputs = (_DLTensor * len(capsules))(*map(_described, capsules))
        outputs = (_Pointer * len(self.signature.outputs))()
        archive.checked(self._run(self.instance.handle, inputs, len(inputs), outputs, len(outputs), stream))
        return [Tensor(self, each, stream) if each else None for each in outputs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.run(self.signature.tensors(args, kwargs))
        return self.signature.result(self.signature.leaves(outputs, _number))

    def copy(self, tensor: Any, *, to_host: bool = False, stream: int = 0) -> Tensor:
        capsule, made = _capsule_of(tensor, stream, "what is copied"), _Pointer()
        described = ctypes.byref(_described(capsule))
        archive.checked(self._copy(self.instance.handle, described, to_host, ctypes.byref(made), stream))
        return Tensor(self, made.value or 0, stream)

    def to_device(self, tensor: Any) -> Tensor:
        """A copy on the model's GPU, such as of a NumPy array."""
        return self.copy(tensor)


def _number(tensor: Tensor) -> Any:
    kinds: dict[int, Any] = {0: ctypes.c_int64, 2: ctypes.c_double, 6: ctypes.c_bool}
    return kinds[tensor._described.dtype & 0xFF].from_address(tensor._described.data).value


def load(path: str | os.PathLike[str], model_name: str = "model", *, device: int = 0) -> Model:
    """Returns a callable with the exported signature. A package holds native code, so load only one that you trust."""
    with archive.opened(path) as package:
        return Model(package, model_name, device)
