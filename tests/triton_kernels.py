"""Kernels such as a user would write."""

import triton
import triton.language as tl


@triton.jit
def double_tiles(source, target):
    at = [tl.program_id(0) * 32, 0]
    target.store(at, source.load(at) * 2)


@triton.jit
def double_tiles_on_device(source, target):
    double_tiles(
        tl.make_tensor_descriptor(source, [64, 64], [64, 1], [32, 64]),
        tl.make_tensor_descriptor(target, [64, 64], [64, 1], [32, 64]),
    )


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 512}, num_warps=8)], key=[])
@triton.jit
def scale(source, bias, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + at, at < count) * factor
    if bias is not None:
        value += tl.load(bias + at, at < count)
    tl.store(target + at, value, at < count)


@triton.jit
def triple(values, count):
    at = tl.arange(0, 64)
    tl.store(values + at, tl.load(values + at, at < count) * 3, at < count)
