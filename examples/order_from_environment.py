"""Two overrides of one op. Try it with INDUCTOR_EXT_OVERRIDE_ORDER set to by_tanh, to inductor or to fastest."""

import torch

import inductor_ext


@inductor_ext.override("aten::sigmoid", name="by_tanh")
def by_tanh(x):
    return 0.5 * torch.tanh(0.5 * x) + 0.5


@inductor_ext.override("aten::sigmoid", name="by_exp")
def by_exp(x):
    return 1 / (1 + torch.exp(-x))


if __name__ == "__main__":
    report = inductor_ext.explain(lambda x: torch.sigmoid(x) * x)(torch.randn(1024))
    print(report)
    print("winner:", report.decisions[0].winner)
