"""Puts a Triton RMSNorm into an unedited Hugging Face Llama, which spells the norm out by hand."""

import torch
import triton
import triton.language as tl
from transformers import LlamaConfig, LlamaForCausalLM

import inductor_ext


@triton.jit
def rms_norm_kernel(x, weight, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + at, row * tl.load(weight + columns, inside), inside)


def rms_norm(x, weight, eps):
    wide = x.float()
    return weight * (wide * torch.rsqrt((wide**2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def register():
    @inductor_ext.override(rms_norm, name="triton_rms_norm", device="cuda", cond=lambda x, *_: x.shape[-1] <= 16384)
    def triton_rms_norm(x, weight, eps):
        x, width = x.contiguous(), x.shape[-1]
        out = torch.empty_like(x)
        rms_norm_kernel[(x.numel() // width,)](x, weight, out, width, eps, triton.next_power_of_2(width))
        return out


def main(device="cuda"):
    register()
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config).to(device).eval().requires_grad_(False)
    tokens = torch.randint(256, (1, 8), device=device)

    fast = torch.compile(model, backend="inductor_ext")
    torch.testing.assert_close(fast(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)
    report = inductor_ext.explain(model)(tokens, use_cache=False)
    print(report)
    return report


if __name__ == "__main__":
    main()
