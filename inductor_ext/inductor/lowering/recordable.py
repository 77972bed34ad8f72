"""The calls that may go into a recording: see OpKind.LIBRARY. No tag of torch's says that an op never waits."""

from collections.abc import Mapping
from typing import Any

import torch

from ...codegen import program as p
from ...devices import gpu

_PRODUCTS = """mm addmm bmm baddbmm addbmm _addmm_activation _int_mm _scaled_mm _grouped_mm _weight_int4pack_mm
    _weight_int8pack_mm convolution convolution_backward _cdist_forward _cdist_backward"""
_ATTENTION = """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_flash_attention_for_cpu"""
_ROWS = """zero_ copy_ sum amax amin prod topk sort kthvalue histc cumsum cumprod cummax cummin logcumsumexp
    _embedding_bag _embedding_bag_forward_only _weight_norm_interface_backward"""
_IMAGES = """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    adaptive_max_pool2d adaptive_max_pool2d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    max_pool3d_with_indices_backward grid_sampler_2d_backward upsample_linear1d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward replication_pad1d_backward replication_pad2d_backward"""
_OPS = {f"aten::{name}" for group in (_PRODUCTS, _ATTENTION, _ROWS, _IMAGES) for name in group.split()}


def is_library_call(name: str, arguments: Mapping[str, Any], device: int) -> bool:
    if name not in _OPS and name != "inductor_ext::native":
        return False
    if arguments.get("dropout_p"):  # it reads the generator on the host
        return False
    if device == p.CPU or not gpu().records_library_ops:
        return device == p.CPU
    if name == "aten::histc":  # with no range, it reads the data's
        return bool(arguments["min"] != arguments["max"])
    if name == "aten::_grouped_mm":  # elsewhere it loops over the groups on the host
        return torch.cuda.get_device_properties(device).major in (9, 10) and arguments["self"].dtype == "bfloat16"
    return True
