"""Builds each model's library, and writes the archive."""

import concurrent.futures
import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import re
import secrets
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils import _pytree as pytree

from .. import devices, progress
from ..codegen import package as tables
from ..codegen import program as p
from ..errors import FallbackError, PackageError
from ..inductor import ahead, exported, foreign, targets, workers
from ..inductor.values import dtype_name
from ..options import parse_flag
from ..wrappers import build, native
from . import archive, calls
from .weights import WeightWriter

_HOST = build.INCLUDE.parent / "package"
_TOP = "package"


def _programs(given: Any) -> dict[str, Any]:
    programs = dict(given) if isinstance(given, Mapping) else {"model": given}
    for name, program in programs.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise PackageError(f"a model's name must be made of ASCII letters, digits, '_', '-' and '.', not {name!r}")
        if not isinstance(program, torch.export.ExportedProgram):
            raise TypeError(
                f"a package is made from what torch.export.export returns, not from a {type(program).__name__}"
            )
    for name, longer in itertools.pairwise(sorted(programs)):
        if longer.startswith(name):
            raise PackageError(f"the name {longer!r} starts with {name!r}, and torch's loader would confuse the two")
    if not programs:
        raise PackageError("a package needs at least one model")
    return programs


def _target(programs: Mapping[str, Any], given: str | None) -> tuple[targets.Target, torch.device | None]:
    """Also the device that stands for the GPU while compiling."""
    gpus = {each for program in programs.values() for each in exported.devices_of(program) if each.type == "cuda"}
    if len(gpus) > 1:
        raise PackageError(f"a package runs on one GPU, but this uses {', '.join(sorted(map(str, gpus)))}")
    if given is None and gpus and not torch.cuda.is_available():
        raise PackageError("this machine has no GPU, so say which to build for, as in target='sm_90'")
    target = targets.Target.parse(given or (targets.present_gpu(*gpus) if gpus else "cpu"))
    if not target.is_gpu:
        return target, None
    return target, torch.device("cuda", 0) if target.is_absent_gpu else next(
        iter(gpus), torch.device("cuda", torch.cuda.current_device())
    )


def _start_host(target: targets.Target, standalone: bool) -> list[concurrent.futures.Future[Path]]:
    """The objects that all such packages share."""
    cache, submit = workers.cache(), workers.pool().submit
    flags = [
        "-std=c++17",
        "-O1",
        "-pthread",
        *([] if standalone else [f"-isystem{Path(torch.__file__).parent / 'include'}"]),
    ]
    source = _HOST / ("standalone.cpp" if standalone else "torch.cpp")
    started = [submit(build.build_once, cache, f"{source.stem}.o", source, flags, build.sources_digest(_HOST))]
    if target.is_gpu:
        gpu = devices.gpu()
        started += [
            submit(build.build_runtime, cache, gpu.build_flags(), gpu.translation, name)
            for name in ("runtime.o", "device.o")
        ]
    return started


def _described(name: str | None, value: Any, **more: Any) -> dict[str, Any]:
    named = {} if name is None else {"name": name}
    if isinstance(value, torch.Tensor):
        shape = [size if isinstance(size, int) else str(size.node._expr) for size in value.shape]
        return {**named, "dtype": dtype_name(value.dtype), "shape": shape, "device": value.device.type, **more}
    return {**named, "value": value} if isinstance(value, bool | int | float | str | None) else {"number": str(value)}


def _code(device: torch.device) -> int:
    return 0 if device.type == "cuda" else p.CPU


class _Model:
    def __init__(
        self, model: exported.Restated, options: Mapping[str, Any], target: targets.Target, standalone: bool
    ) -> None:
        self.model, self.target, self.standalone = model, target, standalone
        try:
            self.compiled = ahead.compile_model(model, options, target, standalone)
        except FallbackError as error:
            raise PackageError(f"a package cannot carry this graph: {error.fallback}") from None
        self.program = self.compiled.printed.lowered.program
        self.calls = calls.calls_of(self.program, standalone, target.is_amd)
        if standalone and self.program.cpu_kernels:
            raise PackageError("part of this model computes on the CPU, which needs libtorch: move it to the GPU")
        self.specs = [pytree.treespec_dumps(each) for each in model.exported.call_spec]
        self.results = [
            getattr(each, "meta", {}).get("example_value") for each in model.graph.graph.output_node().args[0]
        ]

    def _natives(self) -> list[tuple[str, bytes]]:
        steps = (step for step in p.walk(self.program.steps) if isinstance(step, p.Op))
        keys = dict.fromkeys(step.args[0] for step in steps if step.name.startswith("inductor_ext::native"))
        arch = self.target.name if self.target.is_gpu else None
        return [(key, Path(foreign.build_native(native.sources[key], arch)).read_bytes()) for key in keys]

    def _tables(self, weights: WeightWriter) -> tables.Package:
        model, gpu = self.model, devices.gpu() if self.target.is_gpu else None
        given = [(each.tensor, _code(each.device)) for each in model.weights]
        given += [(each, _code(each.device)) for each in self.compiled.printed.lowered.constants]
        inputs = [
            tables.Input(name, dtype_name(x.dtype), _code(x.device), x.dim(), index in self.compiled.mutated)
            for index, (name, x) in enumerate(model.tensors)
        ]
        return tables.Package(
            self.target.name,
            " ".join(self.compiled.cpu_features),
            (gpu.standalone_library if self.standalone else gpu.driver_library) if gpu else "",
            gpu.torch_library if gpu and not self.standalone else "",
            self.specs[0],
            self.specs[1],
            len(self.results),
            torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32",
            inputs,
            *weights.tables(given),
            [(name, index) for index, each in enumerate(model.weights) for name in each.names],
            self.calls,
            self._natives(),
        )

    def library(self, weights: WeightWriter, host: list[concurrent.futures.Future[Path]]) -> bytes:
        printed, described = self.compiled.printed, self._tables(weights)
        source = printed.source + tables.print_tables(described, len(printed.images))
        images = [*printed.images, *(data for _, data in described.natives)]
        # The host comes first, so that inline functions are taken from it, and not from code for a newer processor.
        linked = [*(each.result() for each in host), *self.compiled.linked, "-ldl", "-pthread", "-s"]
        linked += [] if self.standalone else build.needing(workers.cache(), "libtorch_cpu.so")
        with tempfile.TemporaryDirectory() as folder:
            build.link_wrapper(
                output := Path(folder, "model.so"), source, images, [*linked, "-Wl,-Bsymbolic,-z,nodelete"]
            )
            return output.read_bytes()

    def manifest(self) -> dict[str, Any]:
        model = self.model
        mutated = {model.tensors[index][0] for index in self.compiled.mutated if index < len(model.tensors)}
        return {
            "arguments": exported.argument_names(model.exported),
            "in_spec": self.specs[0],
            "out_spec": self.specs[1],
            "inputs": [_described(name, value, mutated=name in mutated) for name, value in model.leaves],
            "outputs": [_described(None, model.fixed_outputs.get(at, each)) for at, each in enumerate(self.results)],
            "ranges": {str(symbol): limits for symbol, limits in model.ranges.items()},
            "constants": {
                name: _described(None, each.tensor, device=each.device.type)
                for each in model.weights
                for name in each.names
            },
            "kernels": list(self.program.kernels),
            "ops": sorted({each.name for each in self.calls}),
            "overrides": self.compiled.overrides,
            "cpu_features": self.compiled.cpu_features,
        }


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise IsADirectoryError(f"package_path must name a file, but {path} is a folder")
    draft = path.with_name(f".{secrets.token_hex(8)}.pt2-draft")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_package(
    given: Any,
    package_path: str | os.PathLike[str],
    options: Mapping[str, Any],
    target_name: str | None,
    standalone: bool,
) -> str:
    programs, path, standalone = _programs(given), Path(package_path).expanduser(), parse_flag(standalone)
    target, gpu = _target(programs, target_name)
    if standalone and not target.is_gpu:
        raise PackageError(
            "a standalone package is for a GPU: export the model on one, or pass a target such as 'sm_90'"
        )
    build.compiler()
    device = "cuda" if target.is_gpu else "cpu"
    with progress.shown("tracing"), _replacing(path.resolve()) as file, zipfile.ZipFile(file, "w") as zipped:
        with (
            ahead.building_for(target),
            zipped.open(f"{_TOP}/{archive.WEIGHTS}", "w", force_zip64=True) as entry,
            concurrent.futures.ThreadPoolExecutor(1) as thread,
        ):
            host, weights = _start_host(target, standalone), WeightWriter(entry, thread)
            restated = {name: exported.Restated(program, gpu) for name, program in programs.items()}
            for each in (weight for model in restated.values() for weight in model.weights):
                weights.add(each.tensor)
            models = {name: _Model(model, options, target, standalone) for name, model in restated.items()}
            progress.now("writing the package")
            entries: dict[str, str | bytes] = {
                archive.model_entry(name, ".so"): each.library(weights, host) for name, each in models.items()
            }
        manifest = {
            "format": archive.FORMAT,
            "built_with": {"inductor_ext": importlib.metadata.version("inductor_ext"), "torch": torch.__version__},
            "machine": platform.machine(),
            "target": target.name,
            "device": device,
            "standalone": standalone,
            "weight_bytes": weights.end,
            "models": {name: each.manifest() for name, each in models.items()},
        }
        entries |= {"archive_format": "pt2", "archive_version": "0", ".data/version": "6"}
        entries[archive.MANIFEST] = json.dumps(manifest, indent=1)
        for name in models:
            entries[archive.model_entry(name, ".cpp")] = ""
            entries[archive.model_entry(name, "_metadata.json")] = json.dumps({"AOTI_DEVICE_KEY": device})
        for name, data in entries.items():
            zipped.writestr(f"{_TOP}/{name}", data)
    return str(path)
