"""Public architectures with random weights. On a CPU they are shrunk."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Setting:
    device: str
    reference: bool = False  # the same weights and inputs, computed in float32
    dtype: torch.dtype = torch.bfloat16
    layers: int | None = None  # in the place of a model's own depth
    full_size: bool = False  # even on the CPU
    narrow: bool = False  # at full depth, with so little arithmetic that a call's time is the host's

    @property
    def shrunk(self) -> bool:
        return self.device == "cpu" and not self.full_size

    def cast(self, value: Any) -> Any:
        value = value.to(self.device, torch.float32 if self.shrunk else self.dtype)
        return value.float() if self.reference else value

    def make(self, model: Callable[[], torch.nn.Module]) -> Any:
        with torch.device(self.device):
            made = self.cast(model()).eval()
        torch.cuda.empty_cache()  # many processes share the GPU
        return made

    def depth(self, layers: int) -> int:
        return self.layers or (1 if self.shrunk and not self.narrow else layers)

    def tokens(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(1000, (batch, length), device=self.device)


@dataclasses.dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    new_input: Callable[[], torch.Tensor]
    trains: bool = False
    compile: Callable[..., Any] = torch.compile
    traced: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # a first input's shape, and its dynamic axes


class Field(torch.nn.Module):
    """One field of a transformers model's output."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(x, labels=x) if self.name == "loss" else self.model(x), self.name)


class Decode(torch.nn.Module):
    """One token against a half-full static cache, which is wound back before each call."""

    def __init__(self, model: Any, prompt: torch.Tensor) -> None:
        from transformers import StaticCache

        super().__init__()
        self.model, self.position = model, prompt.shape[1]
        self.cache = StaticCache(config=model.config, max_cache_len=2 * self.position)
        with torch.no_grad():
            model(prompt, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        for index, layer in enumerate(self.cache.layers):  # torch.export lets only buffers be written
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{index}", getattr(layer, name), persistent=False)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        for index, layer in enumerate(self.cache.layers):
            if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
                for name in ("keys", "values", "cumulative_length"):
                    setattr(layer, name, getattr(self, f"{name}{index}"))
            layer.cumulative_length.fill_(self.position)
        return self.model(token, past_key_values=self.cache, use_cache=True).logits


def mlp(setting: Setting, rows: int = 8, width: int = 256, layers: int = 4, activation: Any = torch.nn.ReLU) -> Case:
    model = setting.make(
        lambda: torch.nn.Sequential(
            *(part for _ in range(layers) for part in (torch.nn.Linear(width, width), activation()))
        )
    )
    return Case(model, lambda: setting.cast(torch.randn(rows, width)))


def bert(setting: Setting, batch: int, length: int) -> Case:
    from transformers import BertConfig, BertModel

    widths = {"hidden_size": 24, "intermediate_size": 24} if setting.narrow else {}
    model = setting.make(lambda: BertModel(BertConfig(num_hidden_layers=setting.depth(12), **widths)))
    return Case(
        Field(model, "last_hidden_state"), lambda: setting.tokens(min(batch, 4) if setting.shrunk else batch, length)
    )


def _llama(setting: Setting, **more: Any) -> Any:
    """The shapes of Llama-3.2-1B."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, vocabulary = (16, 1000) if setting.narrow else (256, 1000) if setting.shrunk else (2048, 128256)
    heads = 4 if setting.narrow else 32
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=setting.depth(16),
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        tie_word_embeddings=True,
        **more,
    )
    return setting.make(lambda: LlamaForCausalLM(config))


def llama_decode(setting: Setting, batch: int = 1, prompt: int = 512) -> Case:
    return Case(Decode(_llama(setting), setting.tokens(batch, prompt)), lambda: setting.tokens(batch, 1))


class GrowingDecode(torch.nn.Module):
    """One token against keys and values whose length is dynamic, and which are copied to grow."""

    def __init__(self, model: Any, prompt: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        with torch.no_grad():
            layers = model(prompt, use_cache=True, logits_to_keep=1).past_key_values.layers
        self.past = [(layer.keys.contiguous(), layer.values.contiguous()) for layer in layers]
        for tensor in itertools.chain(*self.past):
            torch._dynamo.mark_dynamic(tensor, 2)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        from transformers import DynamicCache

        cache = DynamicCache(self.past, config=self.model.config)
        return self.model(token, past_key_values=cache, use_cache=True).logits


def llama_decode_dynamic(setting: Setting) -> Case:
    return Case(GrowingDecode(_llama(setting), setting.tokens(1, 500)), lambda: setting.tokens(1, 1))


NEW_TOKENS = 64


class Generate(torch.nn.Module):
    """Hugging Face's own loop, which runs the prompt eagerly and compiles the step that decodes."""

    def __init__(self, model: Any, **settings: Any) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, prompt: torch.Tensor) -> torch.Tensor:
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return self.model.generate(prompt, do_sample=False, cache_implementation="static", **length, **self.settings)

    def compiled(self, **arguments: Any) -> "Generate":
        from transformers import CompileConfig

        return Generate(self.model, compile_config=CompileConfig(**{"mode": None, **arguments}))


def llama_generate(setting: Setting) -> Case:
    model = Generate(_llama(setting, pad_token_id=0), disable_compile=True)
    return Case(model, lambda: setting.tokens(1, 128), compile=Generate.compiled)


def t5_encoder(setting: Setting) -> Case:
    from transformers import T5Config, T5EncoderModel

    model = setting.make(lambda: T5EncoderModel(T5Config(num_layers=setting.depth(6))))
    return Case(Field(model, "last_hidden_state"), lambda: setting.tokens(1, 77))


def mpnet(setting: Setting, batch: int, length: int) -> Case:
    """It spells its attention out."""
    from transformers import MPNetConfig, MPNetModel

    model = setting.make(lambda: MPNetModel(MPNetConfig(num_hidden_layers=setting.depth(12))))
    return Case(Field(model, "last_hidden_state"), lambda: setting.tokens(batch, length))


def wav2vec2(setting: Setting) -> Case:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = setting.make(lambda: Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=setting.depth(12))))
    return Case(Field(model, "last_hidden_state"), lambda: setting.cast(torch.randn(1, 23001)))


def clip_text(setting: Setting) -> Case:
    from transformers import CLIPTextConfig, CLIPTextModel

    model = setting.make(lambda: CLIPTextModel(CLIPTextConfig(num_hidden_layers=setting.depth(12))))
    return Case(Field(model, "last_hidden_state"), lambda: setting.tokens(3, 77))


def pythia_decode(setting: Setting) -> Case:
    """The shapes of Pythia-160M."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "vocab_size": 50304}
    model = setting.make(lambda: GPTNeoXForCausalLM(GPTNeoXConfig(num_hidden_layers=setting.depth(12), **sizes)))
    return Case(Decode(model, setting.tokens(3, 151)), lambda: setting.tokens(3, 1))


def llama_prefill(setting: Setting, length: int = 2048) -> Case:
    length = min(length, 512) if setting.shrunk else length
    return Case(Field(_llama(setting, use_cache=False), "logits"), lambda: setting.tokens(1, length))


def gpt2_train(setting: Setting) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=setting.depth(12), use_cache=False, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    model = setting.make(lambda: GPT2LMHeadModel(config)).train()
    return Case(Field(model, "loss"), lambda: setting.tokens(*((1, 16) if setting.shrunk else (8, 1024))), trains=True)


class Padded(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, attention_mask=tokens != 0, labels=tokens).loss


def bert_finetune(setting: Setting) -> Case:
    """Its dropout costs what any does, and is too rare to hide an error."""
    from transformers import BertConfig, BertForMaskedLM

    rates = {"hidden_dropout_prob": 1e-7, "attention_probs_dropout_prob": 1e-7}
    model = setting.make(lambda: BertForMaskedLM(BertConfig(num_hidden_layers=setting.depth(12), **rates))).train()
    return Case(Padded(model), lambda: (setting.tokens(8, 96) + 1).tril(70), trains=True)


def mixtral_decode(setting: Setting) -> Case:
    """Two experts of eight, at a quarter of Mixtral's width and depth."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = setting.make(lambda: MixtralForCausalLM(MixtralConfig(num_hidden_layers=setting.depth(8), **sizes)))
    return Case(Decode(model, setting.tokens(1, 200)), lambda: setting.tokens(1, 1))


def vision(setting: Setting, name: str, batch: int = 1, side: int = 224, **shrunk: Any) -> Case:
    import timm

    model = timm.create_model(name, **(shrunk if setting.shrunk else {}))
    for label, parameter in model.named_parameters():
        if parameter.dim() == 1 and label.endswith(("weight", "gamma")):
            parameter.data.uniform_(0.3, 0.8)  # some start at zero, which would hide their branch from the error
        elif parameter.dim() == 2 and not parameter.any():
            parameter.data.normal_(std=0.02)
    model = setting.cast(model).to(memory_format=torch.channels_last).eval()
    return Case(
        model, lambda: setting.cast(torch.randn(batch, 3, side, side)).contiguous(memory_format=torch.channels_last)
    )


class Autocast(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, enabled: bool) -> None:
        super().__init__()
        self.model, self.enabled = model, enabled

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, self.enabled):
            return torch.nn.functional.cross_entropy(
                self.model(images), torch.arange(len(images), device=images.device)
            )


def vision_train(setting: Setting, name: str, batch: int) -> Case:
    case = vision(dataclasses.replace(setting, dtype=torch.float32), name, batch)
    return Case(Autocast(case.model.train(), not setting.reference), case.new_input, trains=True)


Workload = Callable[[Setting], Case]


def _dynamic(
    workload: Callable[..., Case], traced: tuple[int, ...], axes: tuple[int, ...], **arguments: Any
) -> Workload:
    return lambda setting: dataclasses.replace(workload(setting, **arguments), traced=(traced, axes))


def _in(dtype: torch.dtype, workload: Callable[..., Case], narrow: bool = False, **arguments: Any) -> Workload:
    return lambda setting: workload(dataclasses.replace(setting, dtype=dtype, narrow=narrow), **arguments)


LATENCY: dict[str, Workload] = {
    "mlp": mlp,
    "bert_b1": functools.partial(bert, batch=1, length=128),
    "vit_b1": functools.partial(vision, name="vit_base_patch16_224", depth=1),
    "resnet50_b1": functools.partial(vision, name="resnet50", layers=(1, 1, 1, 1)),
    "llama_decode": llama_decode,
}
THROUGHPUT: dict[str, Workload] = {
    "bert_b64": functools.partial(bert, batch=64, length=256),
    "llama_prefill": llama_prefill,
    "gpt2_train": gpt2_train,
}
# Other families, with odd sizes, which are not timed for tuning.
HELD_OUT: dict[str, Workload] = {
    "efficientnet_b0": _in(torch.bfloat16, vision, name="efficientnet_b0", side=201),
    "mobilenetv3": _in(torch.float32, vision, name="mobilenetv3_large_100", side=231),
    "mixer_s16": _in(torch.bfloat16, vision, name="mixer_s16_224"),
    "pythia_decode": _in(torch.float16, pythia_decode),
    "swin_tiny": _in(torch.float16, vision, name="swin_tiny_patch4_window7_224"),
    "clip_text": _in(torch.bfloat16, clip_text),
}
OTHERS: dict[str, Workload] = {
    "convnext_tiny": _in(torch.float16, vision, name="convnext_tiny", side=200),
    "t5_encoder": _in(torch.float32, t5_encoder),
    "wav2vec2": _in(torch.float16, wav2vec2),
    "mixtral_decode": mixtral_decode,
    "mpnet_b1": functools.partial(mpnet, batch=1, length=77),
    "mpnet_b32": functools.partial(mpnet, batch=32, length=384),
}
TRAINING: dict[str, Workload] = {
    "bert_finetune": bert_finetune,
    "vit_train": functools.partial(vision_train, name="vit_small_patch16_224", batch=4),
    "resnet18_train": functools.partial(vision_train, name="resnet18", batch=8),
}
DECODE: dict[str, Workload] = {
    **{f"llama_decode_b{batch}": functools.partial(llama_decode, batch=batch) for batch in (4, 16, 64)},
    "llama_decode_dynamic": llama_decode_dynamic,
}
_TEXTS, _PROMPTS, _IMAGES = ((2, 37), (0, 1)), ((1, 37), (1,)), ((2, 3, 224, 224), (0,))
DYNAMIC: dict[str, Workload] = {
    "bert_dynamic_2x50": _dynamic(bert, *_TEXTS, batch=2, length=50),
    "bert_dynamic_64x256": _dynamic(bert, *_TEXTS, batch=64, length=256),
    "resnet50_dynamic_3": _dynamic(LATENCY["resnet50_b1"], *_IMAGES, batch=3),
    "resnet50_dynamic_64": _dynamic(LATENCY["resnet50_b1"], *_IMAGES, batch=64),
    "llama_dynamic_50": _dynamic(llama_prefill, *_PROMPTS, length=50),
    "llama_dynamic_2048": _dynamic(llama_prefill, *_PROMPTS),
}
GENERATE: dict[str, Workload] = {"llama_generate": llama_generate}
HOST: dict[str, Workload] = {
    "tiny_mlp": functools.partial(mlp, width=8, layers=8, activation=torch.nn.Tanh),
    "narrow_bert": _in(torch.bfloat16, bert, narrow=True, batch=1, length=4),
    "narrow_llama": _in(torch.bfloat16, llama_decode, narrow=True, prompt=4),
}
GROUPS = {
    "latency": LATENCY,
    "throughput": THROUGHPUT,
    "held_out": HELD_OUT,
    "others": OTHERS,
    "training": TRAINING,
    "decode": DECODE,
    "dynamic": DYNAMIC,
    "generate": GENERATE,
    "host": HOST,
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
