"""The benchmarks' architectures, shrunk, and one pretrained model."""

import copy

import pytest
import torch

from benchmarks.workloads import WORKLOADS, Setting

from .helpers import assert_close, compiled, counting


@pytest.mark.parametrize(
    "name",
    [
        "bert_b1",
        "llama_decode",
        "gpt2_train",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("vit_b1", "resnet50_b1", "llama_prefill")),
    ],
)
def test_workload(name):
    case = WORKLOADS[name](Setting("cpu"))
    twin, x = copy.deepcopy(case.model), case.new_input()
    with torch.set_grad_enabled(case.trains):
        results = compiled(case.model)(x), twin(x)
    assert_close(*results)
    if case.trains:
        assert_close(
            *(
                torch.autograd.grad(loss, list(model.parameters()))
                for loss, model in zip(results, (case.model, twin), strict=True)
            )
        )


@pytest.mark.slow
def test_pretrained_model_generates_eagers_tokens():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)("A compiler is a program that", return_tensors="pt")
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**prompt, **settings)
    model.forward = compiled(model.forward, fullgraph=True)
    with counting() as counts:
        assert torch.equal(model.generate(**prompt, **settings), expected)
    assert counts["calls"] == 32
