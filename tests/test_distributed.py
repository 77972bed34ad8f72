"""Data and tensor parallelism under torchrun: two ranks on gloo, or one on NCCL."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.distributed import DDPOptimizer

from inductor_ext.backend import backend

from .helpers import assert_close, counting, mlp
from .test_caches import folder  # noqa: F401


def launch(tmp_path, device, ranks):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", "tests.ranks", device, tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command,
        cwd=Path(__file__).parent.parent,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.usefixtures("folder")
def test_ranks_match_eager_and_share_a_cache(tmp_path, device):
    ranks = 2 if device == "cpu" else 1
    cold = launch(tmp_path, device, ranks)
    for rank in cold:
        for name, found in rank.items():
            assert len(found["compiled"]) == 20 and found["counts"]["calls"] >= 40, name
            assert all(map(math.isfinite, found["eager"])), name
            assert_close(found["compiled"], found["eager"], rtol=1e-3, atol=1e-4)
    assert all(rank["tensor"]["collectives"] == cold[0]["tensor"]["collectives"] != [] for rank in cold) or ranks == 1
    assert cold[0]["functional"]["collectives"]
    for rank, before in zip(launch(tmp_path, device, ranks), cold, strict=True):
        assert rank["fsdp"]["counts"]["cache_hits"] and rank["functional"]["counts"]["cache_hits"]
        assert_close([each["compiled"] for each in rank.values()], [each["compiled"] for each in before.values()])


def test_a_split_graph_survives_a_late_destructor():
    def after_the_destructor(graph, examples):
        torch._guards.TracingContext.get().fakify_first_call = False
        return backend(graph, examples, options={"strict": True})

    model, x = mlp("cpu", layers=2).requires_grad_(), torch.randn(4, 32)
    splitter = DDPOptimizer(1024, after_the_destructor, first_bucket_cap=1024)
    with counting() as counts:
        assert_close(torch.compile(model, backend=splitter.compile_fn)(x), model(x))
    assert counts["calls"] == 2
