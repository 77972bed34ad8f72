"""Runs a package on torch's tensors."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import standalone
from ..errors import PackageError
from . import archive
from .signature import Signature

_Pointer = ctypes.c_void_p
_address = ctypes.PYFUNCTYPE(_Pointer, ctypes.py_object, _Pointer)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, _Pointer, _Pointer, _Pointer)(("PyCapsule_New", ctypes.pythonapi))
_new_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
_from_handle = torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _handles(tensors: Sequence[torch.Tensor]) -> Any:
    return (_Pointer * len(tensors))(*[_address(each, None) for each in _new_handles(tensors)])


def _parts(value: Any) -> Sequence[Any] | None:
    node = None if isinstance(value, Mapping | tuple | list) else pytree.SUPPORTED_NODES.get(type(value))
    return list(node.flatten_fn(value)[0]) if node else None


def _plain(value: Any, label: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python):
        raise TypeError(f"{label} should be a plain tensor, but is a {type(value).__name__}")
    return value.resolve_conj().resolve_neg()


class PackagedModel:
    """Several threads may call it at once. A call runs on the current stream, and records no gradients."""

    def __init__(self, package: archive.Archive, name: str, device: int) -> None:
        self._model = model = package.model(name)
        self._signature = Signature(model, _parts)
        self._mutated = [n for n, each in enumerate(x for x in model["inputs"] if "dtype" in x) if each["mutated"]]
        self._device = device
        self._rebuild = self._rebuilder()
        if package.manifest["standalone"]:
            self._standalone = standalone.Model(package, name, device)
            self._instance, self._run = self._standalone.instance, self._run_standalone
        else:
            self._instance, self._run = archive.Instance(package, name, device), self._run_on_torch
            self._call = self._instance.function(
                "ix_run_torch", _Pointer, _Pointer, ctypes.c_size_t, _Pointer, ctypes.c_size_t
            )
            self._outputs = _Pointer * len(model["outputs"])

    def _rebuilder(self) -> Callable[[list[Any]], Any]:
        signature = self._signature
        if signature.out_spec["type"] is None and "dtype" in signature.outputs[0]:
            return lambda outputs: outputs[0]
        try:
            unflatten = pytree.treespec_loads(self._model["out_spec"]).unflatten
        except (NotImplementedError, ImportError, AttributeError):  # the result's class is not defined in this process
            unflatten = signature.result
        return lambda outputs: unflatten(signature.leaves(outputs, torch.Tensor.item))

    def _run_on_torch(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        outputs = self._outputs()
        archive.checked(self._call(self._instance.handle, _handles(tensors), len(tensors), outputs, len(outputs)))
        return [each and _from_handle(_capsule(each, None, None)) for each in outputs]

    def _run_standalone(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        outputs = self._standalone.run([each.detach() for each in tensors], stream)
        return [each and torch.from_dlpack(each) for each in outputs]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors(args, kwargs)
        for each in tensors:
            if type(each) not in _PLAIN or each.is_conj() or each.is_neg():
                return self._call_resolved(tensors)
        return self._call_plain(tensors)

    def _call_resolved(self, tensors: Sequence[Any]) -> Any:
        plain = [_plain(each, f"input {self._signature.tensor_name(n)}") for n, each in enumerate(tensors)]
        result = self._call_plain(plain)
        for index in self._mutated:
            if plain[index] is not tensors[index]:
                tensors[index].detach().copy_(plain[index])
        return result

    def _call_plain(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._mutated:
            torch.autograd.graph.increment_version([tensors[index] for index in self._mutated])
        if not torch._C._is_any_autocast_enabled():
            return self._rebuild(self._run(tensors))
        with torch._C._DisableAutocast():
            return self._rebuild(self._run(tensors))

    def get_constant_fqns(self) -> list[str]:
        return list(self._model["constants"])

    def load_constants(
        self, constants_map: Mapping[str, torch.Tensor], *, check_full_update: bool = False, user_managed: bool = False
    ) -> None:
        """Replaces weights by name, between calls. A `user_managed` tensor is used where it lies, and not copied."""
        if self._run != self._run_on_torch:
            raise PackageError("the weights of a standalone package cannot be replaced")
        tensors = [_plain(value, f"constant {name}") for name, value in constants_map.items()]
        names = (ctypes.c_char_p * len(tensors))(*(name.encode() for name in constants_map))
        update = self._instance.function("ix_update_torch", *[_Pointer] * 3, ctypes.c_size_t, *[ctypes.c_bool] * 2)
        archive.checked(
            update(self._instance.handle, names, _handles(tensors), len(tensors), check_full_update, user_managed)
        )

    def counters(self) -> dict[str, int]:
        """How many graphs this model's library has recorded, and replayed."""
        return self._instance.counters()


def _index(package: archive.Archive, device: Any) -> int:
    target, text = package.manifest["target"], str(device).strip().lower()
    wanted = None if device is None else torch.device(f"cuda:{text}" if text.isdigit() else text)
    if wanted is not None and wanted.type != package.manifest["device"]:
        raise PackageError(f"{package.path} is for {target}, so it cannot be loaded on {wanted}")
    if package.manifest["device"] == "cpu":
        return -1
    if not torch.cuda.is_available() or bool(torch.version.hip) != target.startswith("gfx"):
        raise PackageError(f"{package.path} is for {target}, and torch finds no such GPU here")
    index = torch.cuda.current_device() if wanted is None or wanted.index is None else wanted.index
    if index >= torch.cuda.device_count():
        raise PackageError(f"there is no device {wanted}: this machine has {torch.cuda.device_count()}")
    torch.cuda.init()
    return int(index)


def load(path: str | os.PathLike[str], name: str, device: Any) -> PackagedModel:
    with archive.opened(path) as package:
        return PackagedModel(package, name, _index(package, device))
