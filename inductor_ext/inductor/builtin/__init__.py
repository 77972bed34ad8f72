"""The overrides that ship with the package. Their code loads Inductor's lowering, so it is imported at first use."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...overrides.registry import BUILTIN, Override
from ..values import library

aten = torch.ops.aten

# The weights are [K, N], and their products stand side by side. If `gate` is set, it is a Triton expression in two
# products, `first` and `second`. `norm` is 1 for an RMS norm of x, and 2 for a layer norm. The weights `ahead`
# are not operands: the kernel starts them on their way to the cache as it ends.
library.define(
    "matmul(Tensor x, Tensor[] weights, Tensor[] biases, bool tf32, str gate='', int norm=0, float epsilon=0.,"
    " Tensor? gain=None, Tensor? shift=None, Tensor[]? ahead=None) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
# The steps, each with its number, are those of `kernels.attention.changed`.
library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale,"
    " str steps='', float[]? numbers=None, Tensor[]? operands=None) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
MATMUL, ATTEND = torch.ops.inductor_ext.matmul.default, torch.ops.inductor_ext.attention.default
SDPA = aten.scaled_dot_product_attention.default
_MATMULS = (aten.mm.default, aten.addmm.default)
_LOSS = (aten.cross_entropy_loss.default,)
_CONVOLUTION = (aten.convolution.default,)


def _imported(path: str) -> Callable[..., Any]:
    module, _, name = path.partition(".")
    return lambda *args, **kwargs: getattr(importlib.import_module(f".{module}", __name__), name)(*args, **kwargs)


def _kernel(name: str, targets: tuple[Any, ...], function: str, cond: str, **more: Any) -> Override:
    fields = {"device": ("cuda",), "cond": _imported(cond), "group": BUILTIN, "targets": targets, "late": True, **more}
    return Override(f"{BUILTIN}_{name}", targets[0], _imported(function), **fields)


def _rewrite(name: str, op: Any, **more: Any) -> Override:
    fields = {"device": ("cuda",), "group": BUILTIN, "targets": (op,), "late": True, "rewrite": True, **more}
    return Override(f"{BUILTIN}_{name}", op, **fields)


def _switch(name: str) -> Override:
    return Override(f"{BUILTIN}_{name}", group=BUILTIN)


MASKS = _rewrite("attention_mask", SDPA)
ROTATIONS = _rewrite("complex_product", aten.view_as_real.default)
_SPELLING = "matmul bmm einsum softmax dropout add mul div tanh where masked_fill amax sub exp sum"
SPELLED_ATTENTION = _rewrite("spelled_attention", aten.softmax.int, language="triton", hides=tuple(_SPELLING.split()))
_ATTENDS = {"language": "triton", "late": False, "hides": ("_scaled_dot_product_",)}
ATTENTION = (
    _kernel("attention", (SDPA,), "attention.compute", "attention.applies", **_ATTENDS),
    _kernel(
        "attention_training",
        (SDPA,),
        "attention_training.compute",
        "attention_training.applies",
        differentiable=True,
        **_ATTENDS,
    ),
)
# Each with its function, and the ops that a graph must have for it to apply.
FUSIONS = {
    _rewrite("attention_operands", ATTEND): (_imported("fusion.attention_operands"), [ATTEND]),
    _rewrite("gated_matmul", MATMUL): (_imported("fusion.gates"), [MATMUL]),
    _rewrite("sibling_matmuls", MATMUL): (_imported("fusion.siblings"), [MATMUL]),
    _rewrite("norm_matvec", MATMUL): (_imported("fusion.norms"), [MATMUL]),
    _rewrite("weight_prefetch", MATMUL): (_imported("fusion.prefetches"), [MATMUL]),
    _rewrite("gelu", aten.gelu.default): (_imported("epilogues.gelus"), [aten.erf.default, aten.tanh.default]),
    _rewrite("inverse_root", aten.sqrt.default): (_imported("epilogues.inverse_roots"), [aten.sqrt.default]),
}
DEPENDENT_LAUNCH = _switch("dependent_launch")
ONLINE_SOFTMAX = _switch("online_softmax")
SIDE_BY_SIDE = _switch("side_by_side")
COMBINED_LAUNCH = _switch("combined_launch")
REPEATED_BLOCKS = _switch("repeated_blocks")
QUICK_ENTRY = _switch("quick_entry")
OVERRIDES = (
    _kernel("matmul", (*_MATMULS, aten.bmm.default), "matmul.compute", "matmul.applies", language="triton"),
    _kernel("expert_matvec", (aten._grouped_mm.default,), "experts.compute", "experts.applies", language="triton"),
    _kernel("tiny_matmul", _MATMULS, "matmul.compute_tiny", "matmul.is_tiny", device=("cpu",)),
    _kernel("aligned_matmul", _MATMULS, "alignment.compute", "alignment.applies"),
    _kernel("outer_product", (aten.bmm.default,), "matmul.compute_outer_product", "matmul.is_outer_product"),
    _kernel("convolution", _CONVOLUTION, "convolution.compute", "convolution.applies", language="triton"),
    _kernel(
        "depthwise", _CONVOLUTION, "convolution.compute_depthwise", "convolution.is_small_depthwise", language="triton"
    ),
    _kernel(
        "batch_norm",
        (aten.batch_norm.default,),
        "batch_norm.compute",
        "batch_norm.applies",
        late=False,
        hides=("_batch_norm",),
    ),
    _kernel(
        "cross_entropy",
        _LOSS,
        "cross_entropy.compute",
        "cross_entropy.applies",
        late=False,
        hides=("log_softmax", "nll_loss_"),
        backward=_imported("cross_entropy.backward"),
    ),
    MASKS,
    ROTATIONS,
    SPELLED_ATTENTION,
    *ATTENTION,
    *FUSIONS,
    DEPENDENT_LAUNCH,
    ONLINE_SOFTMAX,
    SIDE_BY_SIDE,
    COMBINED_LAUNCH,
    REPEATED_BLOCKS,
    QUICK_ENTRY,
)
