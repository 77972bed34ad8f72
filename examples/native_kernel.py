"""Replaces softsign by the torch-free kernel in softsign.cpp: on the GPU if there is one, else on the CPU."""

from pathlib import Path

import torch

import inductor_ext

SOURCE = Path(__file__).with_name("softsign.cpp")


def softsign(x):
    return x / (x.abs() + 1)


def main(device):
    kernel = inductor_ext.native_kernel(SOURCE, "softsign", language="cuda" if device == "cuda" else "cpp")
    fits = lambda x: x.dtype == torch.float32 and x.is_contiguous()  # noqa: E731
    inductor_ext.override(softsign, name="native_softsign", device=device, cond=fits)(kernel)

    def model(x, weight):
        return softsign(x @ weight) @ weight

    x, weight = torch.randn(8, 64, device=device), torch.randn(64, 64, device=device) / 8
    torch.testing.assert_close(torch.compile(model, backend="inductor_ext")(x, weight), model(x, weight))
    report = inductor_ext.explain(model)(x, weight)
    print(report)
    return report


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
