"""The ops that Inductor leaves to ATen are recorded with the kernels round them."""

import pytest
import torch
import torch.nn.functional as F

from .helpers import assert_close, compiled, counting

aten = torch.ops.aten


def gradient_of(function):
    return lambda x: torch.func.grad(lambda x: function(x).square().sum())(x)


def experts(x):
    ends = torch.arange(1, 3, device=x.device, dtype=torch.int32) * 48
    rows = x.reshape(96, 16).bfloat16()
    return torch._grouped_mm(rows, rows.view(2, 48, 16).mT, ends).float()


def four_bits(x):
    weight = (x.flatten()[:256].view(2, 4, 32, 1) * 1e4).int()
    scales = x.flatten()[:128].view(4, 16, 2).bfloat16() / 64
    return aten._weight_int4pack_mm(x.view(12, 128).bfloat16(), weight, 32, scales).float()


# Of a [2, 3, 16, 16] tensor. The first two also run on the simulated GPU.
CALLS = {
    "topk": lambda x: x.topk(3).values,
    "histc": lambda x: x.histc(5, -1, 1),
    "adaptive_avg_pool2d_backward": gradient_of(lambda x: F.adaptive_avg_pool2d(x, 3)),
    "sort": lambda x: x.flatten().sort().values,
    "topk_of_many": lambda x: x.flatten().repeat(40).topk(50).values,
    "kthvalue": lambda x: x.kthvalue(2).values,
    "scans": lambda x: x.cummax(1).values + x.cummin(2).values + x.logcumsumexp(3),
    "embedding_bag": lambda x: F.embedding_bag(x[0, 0, :, :4].argsort(0), x[1, 1]),
    "embedding_bag_for_training": lambda x: aten._embedding_bag(
        x[1, 1], x[0, 0, 0].argsort(), torch.arange(0, 16, 4, device=x.device)
    )[0],
    "int8_weights": lambda x: aten._weight_int8pack_mm(
        x.view(48, 32), (x[0].view(24, 32) * 9).char(), x.view(-1)[:24] / 99
    ),
    "int4_weights": four_bits,
    "addbmm": lambda x: torch.addbmm(x[0, 0], x[0], x[1]),
    "cdist": gradient_of(lambda x: torch.cdist(x[0], x[1], 1)),
    "weight_norm": gradient_of(lambda x: torch._weight_norm(x, x[:, :1, :1, :1].contiguous())),
    "adaptive_avg_pool3d": gradient_of(lambda x: F.adaptive_avg_pool3d(x[None], (2, 3, 3))),
    "adaptive_max_pool2d": gradient_of(lambda x: F.adaptive_max_pool2d(x, 3)),
    "avg_pool": gradient_of(lambda x: F.avg_pool2d(x, 7, 1).sum() + F.avg_pool3d(x[None], (3, 7, 7), 1).sum()),
    "max_pool3d": gradient_of(lambda x: F.max_pool3d(x[None], 2)),
    "grid_sample": gradient_of(lambda x: F.grid_sample(x, x[:, :, :, :2] / 3, align_corners=False)),
    "replication_pad": gradient_of(lambda x: F.pad(F.pad(x, (1, 2, 3, 1), "replicate")[0], (2, 1), "replicate")),
    "upsample": lambda x: (
        aten.upsample_bicubic2d_backward(x, [16, 16], [2, 3, 5, 5], False).sum()
        + aten.upsample_linear1d_backward(x[0], [16], [3, 16, 5], False).sum()
        + aten.upsample_trilinear3d_backward(x[None], [3, 16, 16], [1, 2, 2, 5, 5], False)
    ),
    "grouped_mm": experts,
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.gpu] * (n > 1)) for n, x in enumerate(CALLS)])
def test_an_op_is_replayed(accelerator, name):
    if name == "grouped_mm" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped kernel for this GPU")

    def function(x):
        return CALLS[name](x - x.mean(0, keepdim=True) / 2).tanh().cumsum(0)

    fast = compiled(function, fullgraph=True)
    for _ in range(4):
        x = torch.randn(2, 3, 16, 16, device=accelerator)
        with counting() as counts:
            found = fast(x)
        assert_close(found, function(x), atol=5e-2 if name == "grouped_mm" else 1e-3)
    assert (counts["replays"], counts["ops"]) == (1, 0)


def test_an_op_that_waits_for_its_data_runs_between_replays(accelerator):
    def function(x):
        return (x.softmax(0).softmax(1).softmax(0).histc(8) / 64).outer(x[0]).softmax(0).softmax(1).softmax(0)

    fast, x = compiled(function), torch.randn(8, 16, device=accelerator)
    with counting() as counts:
        assert_close([fast(x) for _ in range(3)], [function(x)] * 3)
    assert (counts["ops"], counts["failed_recordings"]) == (3, 0)
    assert counts["replays"] > 0
