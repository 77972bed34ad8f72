"""The key of a compiled graph: everything that could change its code, found without loading the compiler."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._sympy.symbol import SymT, symbol_is_type

from ..overrides.fingerprint import PLAIN, TRUSTED, Fingerprint
from ..wrappers.build import platform_digest
from ..wrappers.cache import digest
from . import overlaps
from .values import is_parameter, storage_of

_META = ("custom", "recompute", "user_cache_hash")  # what a user may have written in a node's meta
_PRECISIONS = [("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"), ("mkldnn", "conv")]
_FLAGS = """flash_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled cudnn_sdp_enabled overrideable_sdp_enabled
    sdp_priority_order math_sdp_allow_fp16_bf16_reduction cudnn_enabled mkldnn_enabled cudnn_deterministic
    deterministic_algorithms deterministic_algorithms_warn_only deterministic_fill_uninitialized_memory
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    cublas_allow_fp16_accumulation""".split()  # noqa: SIM905
_ENVIRONMENT = re.compile(r"(TRITON_(?!CACHE|HOME|.*_PATH)|ATEN_CPU_|DISABLE_(LLVM|PTXAS)_OPT|PTXAS_)")


class Uncacheable(Exception):
    pass


@functools.cache
def own_digest() -> str:
    """Any change to this package changes what it generates, also where its version stays the same."""
    package = Path(__file__).parent.parent
    folders = (package, package / "codegen", package / "wrappers")
    files = (file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".h", ".cpp"))
    return digest(*sorted({file.read_bytes() for file in files}))


def software() -> str:
    return repr((own_digest(), torch.__version__, torch.version.git_version))


@functools.cache
def processor() -> str:
    """CPU kernels use every instruction that the building machine has."""
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def machine(kinds: Collection[str]) -> str:
    """What compiled code runs on. A graph for a GPU may have CPU kernels too."""
    parts: list[Any] = [software(), platform_digest(), processor()]
    if "cuda" in kinds:
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        parts += sorted({(gpu.gcnArchName, gpu.major, gpu.minor, gpu.multi_processor_count) for gpu in gpus})
    return repr(parts)


def modes() -> str:
    """The settings that tracing consults."""
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    flags = [getattr(torch._C, f"_get_{name}")() for name in _FLAGS]
    precisions = [torch._C._get_fp32_precision_getter(*each) for each in _PRECISIONS]
    basics = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return repr((basics, torch.is_autocast_cache_enabled(), autocast, flags, precisions, torch.get_num_threads()))


def settings_of(config: Any) -> dict[str, Any]:
    """Reading a deprecated one would warn."""
    entries = config._config.items()
    live = (name for name, entry in entries if entry.alias is None and not getattr(entry, "deprecated", False))
    return {name: getattr(config, name) for name in live}


def fixed_floats() -> list[tuple[str, float]]:
    """The Python floats that tracing has relied on the values of. The graph still shows them as inputs."""
    context = torch._guards.TracingContext.try_get()
    if not (shape_env := context and context.fake_mode and context.fake_mode.shape_env):
        return []
    symbols = {*shape_env.replacements}.union(*(guard.expr.free_symbols for guard in shape_env.guards))
    return sorted((x.name, float(shape_env.backed_var_to_val[x])) for x in symbols if symbol_is_type(x, SymT.FLOAT))


def layout(tensor: torch.Tensor) -> str:
    place = (tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else tensor.layout
    return repr((tensor.dtype, tensor.device, tensor.shape, place, tensor.requires_grad))


class _Key:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.code: dict[int, tuple[int, Any]] = {}  # whatever needs a fingerprint

    def refer(self, value: Any) -> str:
        return f"code {self.code.setdefault(id(value), (len(self.code), value))[0]}"

    def add_graph(self, module: Any) -> None:
        if not isinstance(module, GraphModule):
            raise Uncacheable(f"the graph holds a {type(module).__name__}")
        numbers: dict[Node, int] = {}

        def leaf(value: Any) -> Any:
            if isinstance(value, Node):
                return {numbers[value]}
            return value if isinstance(value, (*PLAIN, torch.layout, torch.memory_format)) else {self.refer(value)}

        self.parts.append(self.refer(module.meta.get("_checkpoint_context_fn")))
        for node in module.graph.nodes:
            numbers[node], target, meta = len(numbers), node.target, node.meta
            if node.op == "placeholder":
                target = is_parameter(node)
            elif node.op == "get_attr" and not isinstance(getattr(module, target, None), GraphModule):
                raise Uncacheable(f"the graph holds the constant {target}")
            elif not isinstance(target, str):
                target = getattr(target, "__module__", None), self.refer(target)
            if "kernel_idx" in node.kwargs:
                self.refer(kernel_side_table.get_kernel(node.kwargs["kernel_idx"]))
                self.refer(kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"]))
            notes = [(name, self.refer(meta[name])) for name in _META if meta.get(name)]
            self.parts.append((node.op, target, torch.fx.node.map_aggregate((node.args, node.kwargs), leaf), notes))

    def add_input(self, example: Any, traced: Any) -> None:
        """`traced` has symbols where sizes are dynamic."""
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            shape_env, symbols = example.node.shape_env, sorted(example.node.expr.free_symbols, key=str)
            self.parts.append((example, [shape_env.var_to_range.get(each) for each in symbols]))
        elif isinstance(example, torch.Tensor):
            is_dynamic = isinstance(traced, torch.Tensor) and traced._has_symbolic_sizes_strides
            flags = example.is_leaf, example._is_view(), example.is_conj(), example.is_neg(), example.is_inference()
            self.parts.append((layout(traced if is_dynamic else example), flags))
            if type(example) not in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor):
                self._add_subclass(example, traced)
        elif isinstance(example, PLAIN):
            self.parts.append(example)
        else:
            raise Uncacheable(f"an input is a {type(example).__name__}")

    def _add_subclass(self, example: Any, traced: Any) -> None:
        self.parts.append(self.refer(type(example)))
        if is_traceable_wrapper_subclass(example):
            names, context = example.__tensor_flatten__()
            if mesh := getattr(example, "device_mesh", None):  # tracing bakes in its groups, and this rank's place
                context = repr((context, mesh._dim_group_names, mesh.get_coordinate()))
            self.parts.append(self.refer(context))
            for name in names:
                self.add_input(getattr(example, name), getattr(traced, name, None))

    def add_settings(self, patches: Mapping[str, Any]) -> None:
        configs = (torch._inductor.config, torch._functorch.config, torch.fx.experimental._config)
        for config in configs:
            given = patches if config is configs[0] else {}
            for name, value in settings_of(config).items():
                if not name.endswith(("compile_threads", "_dir", "cpp.cxx")) and "trace." not in name:
                    self._add_setting(name, given.get(name, value))

    def _add_setting(self, name: str, value: Any) -> None:
        if isinstance(value, PLAIN):
            self.parts.append(value)
            return
        if hasattr(value, "uuid"):
            if (uuid := value.uuid()) is None:
                raise Uncacheable(f"{name} has no uuid")
            self.parts.append(uuid)
        self.parts.append(self.refer(value))


def _users_lowerings() -> Iterator[Any]:
    for module, table in (
        ("lowering", "lowerings"),
        ("lowering", "user_lowerings"),
        ("decomposition", "decompositions"),
    ):
        for op, function in getattr(sys.modules.get(f"torch._inductor.{module}"), table, {}).items():
            origin = getattr(inspect.unwrap(getattr(function, "func", function)), "__module__", None) or "torch"
            if origin.partition(".")[0] not in TRUSTED:
                yield str(op), function


def of_graph(
    graph: GraphModule, examples: Sequence[Any], kinds: Collection[str], overrides: str, patches: Mapping[str, Any]
) -> str:
    key = _Key()
    key.parts.append(fixed_floats())
    for name, module in graph.named_modules():
        key.parts.append(name)
        key.add_graph(module)
    placeholders = graph.graph.find_nodes(op="placeholder")
    firsts: dict[Any, int] = {}
    for index, (node, example) in enumerate(zip(placeholders, examples, strict=False)):
        key.add_input(example, node.meta.get("example_value"))
        key.parts.append((firsts.setdefault(storage_of(example), index), firsts.setdefault((id(example),), index)))
    shared = overlaps.families(overlaps.mutated_inputs(graph), examples)
    key.parts.append([overlaps.base_of(examples[index]) for family in shared for index in family])
    key.add_settings(patches)
    code = Fingerprint(*(value for _, value in key.code.values()), *_users_lowerings())
    if not code.complete:
        raise Uncacheable("a custom op has a gradient that cannot be inspected")
    triton = getattr(sys.modules.get("triton"), "__version__", None) if "cuda" in kinds else None
    environment = sorted(pair for pair in os.environ.items() if _ENVIRONMENT.match(pair[0]))
    rest = sys.version, triton, environment, torch.compiler.config.cache_key_tag
    return digest(repr(key.parts), code.digest, overrides, machine(kinds), modes(), repr(rest))
