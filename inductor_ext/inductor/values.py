"""Small things about tensors and graphs that the other modules share. None of it loads Inductor's lowering."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from ..errors import FallbackError, FallbackReason

library = torch.library.Library("inductor_ext", "FRAGMENT")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def is_trained(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(operands))


def graphs_in(graph: GraphModule) -> list[GraphModule]:
    """The graph and its subgraphs."""
    return [module for module in graph.modules() if isinstance(module, GraphModule)]


def storage_of(value: Any) -> int | None:
    """Equal for tensors that share memory."""
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) and torch._C._has_storage(value) else None


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def changes_element_size(node: Node) -> bool:
    """Whether this views a tensor as a wider or a narrower type."""
    return node.target is torch.ops.aten.view.dtype and node.args[1].itemsize != node.args[0].meta["val"].itemsize


def origin_of(node: Node) -> str:
    """The name of the op that was called, before it was decomposed."""
    return str(node.meta.get("original_aten"))


def is_parameter(placeholder: Node) -> bool:
    """Also true of a buffer, and of a tensor that is marked as having a static address."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def gpu_name(device: Any = None) -> str:
    """Such as "sm_90" or "gfx942"."""
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def dtype_name(dtype: torch.dtype) -> str:
    from ..codegen.dtypes import DTYPES

    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise FallbackError(FallbackReason.VALUE, f"a tensor has the type {dtype}")
    return name


def device_code(device: torch.device) -> int:
    from ..codegen.program import CPU, META

    if device.type == "cuda":
        return torch.cuda.current_device() if device.index is None else device.index
    if device.type not in ("cpu", "meta"):
        raise FallbackError(FallbackReason.DEVICE, f"a tensor is on the device {device}")
    return CPU if device.type == "cpu" else META


def typical(size: Any) -> int:
    """A size as it was traced. To look adds no guard."""
    return size if isinstance(size, int) else size.node.hint
