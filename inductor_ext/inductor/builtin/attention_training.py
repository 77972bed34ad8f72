"""Attention with its backward pass and dropout, for short sequences. Unlike the libraries', it can be replayed."""

from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.lowering import empty_strided, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels import tiles
from ..values import is_trained, library
from . import attention, templates

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, float dropout, Tensor? seed"
library.define(f"attention_forward({_OPERANDS}) -> (Tensor, Tensor)", tags=(torch.Tag.flexible_layout,))
library.define(
    f"attention_backward(Tensor gradient, Tensor result, Tensor statistics, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.flexible_layout,),
)
FORWARD, BACKWARD = torch.ops.inductor_ext.attention_forward.default, torch.ops.inductor_ext.attention_backward.default

_SMALL_FLOPS = 4e9
_SMALL_FLOAT32_FLOPS = 5e8
_WIDEST = 128


def applies(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> bool:
    """A user who leaves only the math kernel on may want its second derivative."""
    backends, dropout = torch.backends.cuda, dropout_p or 0.0
    return (
        (is_trained(q, k, v) and not is_trained(mask))
        and (backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled())
        and (isinstance(dropout, float) and 0 <= dropout < 1 and not (dropout and config.fallback_random))
        and attention.is_supported(q, k, v, mask, more.get("scale"))
        and max(q.shape[3], v.shape[3]) <= _WIDEST
        and all(statically_known_true(each.shape[2] <= attention.FEW_KEYS) for each in (q, k))
        and attention.flops(q, k) <= (_SMALL_FLOPS if q.dtype in templates.HALF else _SMALL_FLOAT32_FLOPS)
    )


def compute(
    q: Any, k: Any, v: Any, mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> Any:
    seed = torch.randint(1 << 62, (1,), device=q.device) if dropout_p else None
    return FORWARD(q, k, v, mask, is_causal, attention.scale_of(q, more.get("scale")), dropout_p, seed)[0]


@torch.library.register_fake(FORWARD, lib=library)
def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return attention.heads_last(q, v.shape[3]), q.new_empty(q.numel() // q.shape[3], 1, 2, dtype=torch.float32)


@torch.library.register_fake(BACKWARD, lib=library)
def _fake_gradients(gradient: Any, result: Any, statistics: Any, *operands: Any) -> tuple[torch.Tensor, ...]:
    return tuple(attention.heads_last(each, each.shape[3]) for each in operands[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.settings = inputs[4:7]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:4], inputs[7])


def _backward(context: Any, gradient: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
    *saved, seed = context.saved_tensors
    return *BACKWARD(gradient, *saved, *context.settings, seed), None, None, None, None, None


torch.library.register_autograd(FORWARD, _backward, setup_context=_save, lib=library)
register_lowering(FORWARD, type_promotion_kind=None)(lambda *args: attention.attend(*args, saves=True))


@register_lowering(BACKWARD, type_promotion_kind=None)
def _lower(gradient: Any, result: Any, statistics: Any, q: Any, k: Any, v: Any, *settings: Any) -> tuple[Any, ...]:
    inputs, arguments, widths = attention.operands(q, k, v, *settings)
    saved = {"RESULT": result, "GRADIENT": gradient, "STATISTICS": ir.ExternKernel.require_contiguous(statistics)}
    inputs |= {name: templates.in_memory(each) for name, each in saved.items()}
    arguments += f", RESULT, ({templates.strides('RESULT')}), GRADIENT, ({templates.strides('GRADIENT')}), STATISTICS"
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = templates.sizes(q), templates.sizes(v)
    device, dtype, batches = q.get_device(), q.get_dtype(), batch * kv_heads

    def launch(function: str, places: Any, **outputs: Any) -> Any:
        typical = map(V.graph.sizevars.optimization_hint, (batches, places))
        tile = tiles.gradient_tile(*typical, max(widths), dtype.itemsize, templates.machine(device))  # type: ignore[call-arg]
        body = [
            f"result, row, real = {function}({', '.join([arguments, *outputs])})",
            f"column = tl.arange(0, {widths[0]})[None, :]",
            f"inside = real & (column < {d})",
        ]
        return templates.launch(
            f"attention_gradients.{function}",
            inputs | outputs,
            body,
            ir.FixedLayout(device, dtype, [batches * places, d]),
            ("row", "column"),
            (batches, templates.tiles_of(places, tile.rows), 1),
            [tile],
            width=str(widths[0]),
        )

    of_values = empty_strided([batches * keys, dv], None, dtype=dtype, device=device)
    of_keys = launch("key_gradient_tile", keys, OUT_VALUES=templates.in_memory(of_values))
    of_queries = launch("query_gradient_tile", heads // kv_heads * queries)
    return attention.by_head(of_queries, q), attention.by_head(of_keys, k), attention.by_head(of_values, v)
