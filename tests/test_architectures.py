"""Public architectures, shrunk and with random weights, against eager. `make test-slow` runs them all."""

import copy
import functools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

from .helpers import compiled, counting

TEXT = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 99}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
TWO_SIDED = {"d_model": 32, "vocab_size": 99, "use_cache": False} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 48))
}


def tokens(batch=2, length=9):
    return {"input_ids": torch.randint(3, 90, (batch, length))}


def padded(batch=2, length=9):
    return {
        **tokens(batch, length),
        "attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long(),
    }


def with_decoder(**inputs):
    return {**(inputs or tokens()), "decoder_input_ids": tokens(2, 5)["input_ids"]}


def transformer(kind, inputs=tokens, **sizes):
    def make():
        import transformers

        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))

    return make, inputs


def vision(name, side=32, **sizes):
    def make():
        import timm

        return timm.create_model(name, num_classes=5, **sizes)

    return make, lambda batch=2: {"x": torch.randn(batch, 3, side, side)}


def diffusion(name, inputs, **sizes):
    def make():
        import diffusers

        return getattr(diffusers, name)(**sizes)

    return make, inputs


def noised(key="sample", channels=4, **more):
    return {key: torch.randn(2, channels, 8, 8), "timestep": torch.tensor([3, 40]), **more}


UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
EXPERTS = {"num_experts_per_tok": 2, "num_hidden_layers": 2}
MODELS = {
    "bert": transformer("bert", padded, **TEXT),
    "distilbert": transformer("distilbert", padded, dim=32, n_layers=2, n_heads=2, hidden_dim=48, vocab_size=99),
    "albert": transformer("albert", padded, **TEXT, embedding_size=16),
    "deberta": transformer("deberta-v2", padded, **TEXT | {"num_hidden_layers": 2}, relative_attention=True),
    "modernbert": transformer("modernbert", padded, **TEXT, pad_token_id=0, local_attention=4),
    "gpt2": transformer("gpt2", n_embd=32, n_layer=4, n_head=4, vocab_size=99, use_cache=False),
    "llama": transformer("llama", **DECODER),
    "qwen3": transformer("qwen3", padded, **DECODER),
    "gemma2": transformer("gemma2", **DECODER, sliding_window=4),
    "phi3": transformer("phi3", **DECODER),
    "gpt_neox": transformer("gpt_neox", **TEXT, use_cache=False),
    "bloom": transformer("bloom", hidden_size=32, n_layer=2, n_head=4, vocab_size=99, use_cache=False),
    "mamba": transformer(
        "mamba",
        functools.partial(tokens, 2, 4),
        hidden_size=16,
        num_hidden_layers=1,
        state_size=4,
        vocab_size=99,
        use_cache=False,
    ),
    "t5": transformer(
        "t5", with_decoder, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, vocab_size=99, use_cache=False
    ),
    "bart": transformer("bart", with_decoder, **TWO_SIDED),
    "mixtral": transformer("mixtral", **DECODER | EXPERTS, num_local_experts=4),
    "qwen2_moe": transformer(
        "qwen2_moe", **DECODER | EXPERTS, num_experts=4, moe_intermediate_size=16, shared_expert_intermediate_size=16
    ),
    "whisper": transformer(
        "whisper",
        lambda: with_decoder(input_features=torch.randn(2, 8, 20)),
        **TWO_SIDED,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
    ),
    "wav2vec2": transformer(
        "wav2vec2",
        lambda: {"input_values": torch.randn(2, 400)},
        **TEXT | {"num_hidden_layers": 2},
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
    ),
    "dinov2": transformer(
        "dinov2", lambda: {"pixel_values": torch.randn(2, 3, 24, 24)}, **TEXT, image_size=32, patch_size=8
    ),
    "segformer": transformer(
        "segformer",
        lambda: {"pixel_values": torch.randn(2, 3, 32, 32)},
        depths=[1] * 4,
        hidden_sizes=[8, 8, 16, 16],
        num_attention_heads=[1, 1, 2, 2],
    ),
    "resnet": vision("resnet18", layers=(1, 1, 1, 1), channels=(8, 8, 16, 16), side=64),
    "vit": vision("vit_tiny_patch16_224", img_size=32, depth=4, embed_dim=24),
    "convnext": vision("convnext_atto", depths=(1, 1, 2, 1), dims=(8, 8, 16, 16)),
    "swin": vision(
        "swin_tiny_patch4_window7_224", img_size=32, embed_dim=12, depths=(2, 2), num_heads=(2, 2), window_size=4
    ),
    "efficientnet": vision("test_efficientnet"),
    "mixer": vision("mixer_s32_224", img_size=64, side=64),
    "unet": diffusion(
        "UNet2DConditionModel",
        lambda: noised(encoder_hidden_states=torch.randn(2, 3, 8)),
        **UNET,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    ),
    "autoencoder": diffusion(
        "AutoencoderKL",
        lambda: {"sample": torch.randn(2, 3, 16, 16)},
        **UNET,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "dit": diffusion(
        "DiTTransformer2DModel",
        lambda: noised("hidden_states", class_labels=torch.tensor([1, 2])),
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=3,
        sample_size=8,
        norm_num_groups=4,
    ),
}
TRAINED = ["bert", "gpt2", "llama", "gemma2", "t5", "mixtral", "whisper", "resnet", "vit", "dit"]


def cases(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def built(name):
    """Zeros would hide a branch. Dropout stays off, but batch norm trains."""
    model = MODELS[name][0]().eval()
    for parameter in model.parameters():
        if parameter.std().nan_to_num() == 0:
            parameter.data.uniform_(0.3, 0.8)
    return model, MODELS[name][1]


def tensors(result):
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]


def assert_near(actual, expected):
    assert len(actual) == len(expected) > 0
    floor = 1e-5 * max(each.abs().max() for each in expected)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=float(1e-3 * theirs.abs().max() + floor))


@pytest.mark.parametrize("name", cases(MODELS, quick=["mixtral"]))
@torch.no_grad()
def test_inference(name):
    model, inputs = built(name)
    given = inputs()
    with counting() as counts:
        assert_near(tensors(compiled(model)(**given)), tensors(model(**given)))
    assert counts["calls"]


@pytest.mark.parametrize("name", cases(TRAINED, quick=[]))
def test_training(name):
    model, inputs = built(name)
    twin, given, found = copy.deepcopy(model.train(name == "resnet")), inputs(), []
    for each, function in ((model, compiled(model)), (twin, twin)):
        output = tensors(function(**given))[0]
        (output * torch.arange(output.numel()).cos().view(output.shape)).sum().backward()
        found.append(
            [
                output,
                *(0 * p if p.grad is None else p.grad for p in each.parameters()),
                *(b.float() for b in each.buffers()),
            ]
        )
    assert_near(*found)


@pytest.mark.parametrize("name", cases(["bert", "llama", "gpt2", "vit", "resnet"], quick=[]))
@torch.no_grad()
def test_it_recompiles_no_more_often_than_stock(name):
    model, inputs = built(name)
    shapes = [(2, 9), (2, 12), (3, 12), (5, 7), (1, 30), (4, 64), (2, 9), (7, 70)]
    graphs = {}
    for backend, wrap in (("inductor_ext", compiled), ("inductor", torch.compile)):
        torch.compiler.reset()
        fast, before = wrap(model), counters["stats"]["unique_graphs"]
        for shape in shapes:
            given = inputs(*shape[: 1 if name in ("vit", "resnet") else 2])
            assert_near(tensors(fast(**given)), tensors(model(**given)))
        graphs[backend] = counters["stats"]["unique_graphs"] - before
    assert graphs["inductor_ext"] <= graphs["inductor"]
