"""How a package's host will call each op of a Program, or why it cannot."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torchgen.aoti.fallback_ops import inductor_fallback_ops

from ..codegen import program as p
from ..codegen.package import Call
from ..errors import PackageError

_LETTERS = {
    "TensorType": "T",
    **dict.fromkeys(("IntType", "SymIntType", "ScalarTypeType", "LayoutType", "MemoryFormatType"), "i"),
    "FloatType": "f",
    "BoolType": "b",
    "StringType": "s",
    "DeviceObjType": "D",
    "NumberType": "S",
}
_PREFIXES = {"OptionalType": "?", "ListType": "["}
_STANDALONE = {"aten::mm.out", "aten::bmm.out", "aten::copy_.", "aten::clone.", "aten::zero_.", "aten::randint.low_out"}
_BLAS_TYPES = {"float16", "bfloat16", "float32", "float64"}


def _letters(kind: Any) -> str:
    """ "X" for a type that cannot be passed."""
    if kind.kind() in _PREFIXES:
        return _PREFIXES[kind.kind()] + _letters(kind.getElementType())
    return _LETTERS.get(kind.kind(), "X")


def _op(step: p.Op) -> Any:
    namespace, name = step.name.split("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), step.overload or "default")


def _shim_function(step: p.Op, device: str, letters: list[str]) -> str | None:
    """It takes a Scalar as a double, which would change the type of an integer result."""
    name = f"aoti_torch_{device}_{step.name.partition('::')[2]}{'_' * bool(step.overload)}{step.overload}"
    header = Path(torch.__file__).parent / f"include/torch/csrc/inductor/aoti_torch/generated/c_shim_{device}.h"
    first = next(iter(p.views_in(step.args)), None)
    is_real = first is not None and (first.whole or "float" in first.dtype)
    is_unchanged = not any(key.startswith("v") for key in inductor_fallback_ops.get(str(_op(step)), {}))
    words = sum(2 if each[0] == "[" else each not in "Sf" for each in letters) + len(_op(step)._schema.returns)
    is_simple = all(re.fullmatch(r"[TifbS]|\?[TifSX]|\[[Ti]", each) for each in letters) and words <= 16
    return name if is_real and is_unchanged and is_simple and f" {name}(" in header.read_text() else None


def _standalone_obstacle(step: p.Op, is_amd: bool) -> str | None:
    dtypes = {view.dtype for view in p.views_in(step.args) if not view.whole}
    if f"{step.name}.{step.overload}" not in _STANDALONE or (step.name == "aten::copy_" and len(dtypes) > 1):
        hint = " (convolution is built in for one or two dimensions of fixed size)" * ("convolution" in step.name)
        return f"it needs libtorch{hint}. Build without standalone=True, or give it an override"
    if step.name.endswith("mm") and (is_amd or not dtypes <= _BLAS_TYPES):
        return "no maths library is called for such a product. Build without standalone=True"
    return None


def _call(step: p.Op, device: str, standalone: bool, is_amd: bool) -> Call:
    op = _op(step)
    letters = [_letters(formal.real_type) for formal in op._schema.arguments]
    results = "".join(
        "W" if each.alias_info and each.alias_info.is_write else _letters(each.real_type) for each in op._schema.returns
    )
    function, obstacle = None, None
    if step.name.startswith("inductor_ext::native"):
        pass
    elif step.name in ("inductor_ext::opaque", "inductor_ext::verify"):
        label = next(each for each in step.args[step.name.endswith("opaque") :] if isinstance(each, str))
        raise PackageError(f"a package cannot carry {label}, since it runs or is verified in Python: switch that off")
    elif step.kind is p.OpKind.PYTHON:
        obstacle = "it runs Python. Give it an override in Triton or C++, or define it with torch.library.triton_op"
    elif standalone:
        obstacle = _standalone_obstacle(step, is_amd)
    elif any(kind[-1] == "X" and arg is not None for kind, arg in zip(letters, step.args, strict=True)) or re.search(
        "[XSsD]", results
    ):
        obstacle = "torch's stable C interface cannot pass one of its arguments or results"
    elif any(kind[-1] == "S" and arg is not None for kind, arg in zip(letters, step.args, strict=True)):
        function = _shim_function(step, device, letters)
        is_complex = any(isinstance(each, p.Literal) and each.kind == "complex" for each in step.args)
        if function is None or is_complex or not set(results) <= set("TW"):
            obstacle = "torch's stable C interface cannot pass its Scalar argument"
    if obstacle:
        raise PackageError(f"a package cannot carry the op {op}: {obstacle}")
    if op.namespace not in ("aten", "inductor_ext", "mkldnn", "mkl", "quantized", "_c10d_functional"):
        warnings.warn(f"the package calls {op}, so the library that defines it must be loaded first", stacklevel=2)
    outs = sum(formal.is_out for formal in op._schema.arguments) if function else 0
    return Call(step.name, step.overload, function or "", "".join(letters), results, outs)


def calls_of(program: p.Program, standalone: bool, is_amd: bool) -> list[Call]:
    found: dict[tuple[str, str], Call] = {}
    for step in p.walk(program.steps):
        if isinstance(step, p.Op):
            is_on_gpu = any(program.storages[view.storage].device >= 0 for view in p.views_in(step.args))
            call = _call(step, "cuda" if is_on_gpu else "cpu", standalone, is_amd)
            known = found.setdefault((step.name, step.overload), call)
            if call.function and known.function not in ("", call.function):
                raise PackageError(f"a package cannot carry the op {_op(step)} for both the CPU and the GPU")
            found[step.name, step.overload] = call if call.function else known
    return list(found.values())
