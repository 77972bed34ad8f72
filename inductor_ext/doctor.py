"""What this machine has of what the backend needs. Only `--run` starts a compiler or a bridge."""

import importlib.metadata
import importlib.util
import os
import platform
import shlex
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from . import status
from .inductor import workers
from .overrides import languages
from .wrappers import build

_OLDEST_TORCH, _UNTESTED_TORCH = (2, 11), (2, 17)


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str = ""  # set if the backend cannot do its job without it


def _versions() -> Iterator[Finding]:
    yield Finding("inductor_ext", importlib.metadata.version("inductor_ext"))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    yield Finding("python", platform.python_version(), "" if has_headers else "install its headers (python3-dev)")
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    supported = _OLDEST_TORCH <= release < _UNTESTED_TORCH
    yield Finding("torch", torch.__version__, "" if supported else "install a release from 2.11 to 2.16")
    if absent := languages.why_absent("triton"):
        yield Finding("triton", absent, "pip install triton" if torch.cuda.is_available() else "")
    else:
        yield Finding("triton", importlib.import_module("triton").__version__)


def _compiler() -> Finding:
    try:
        command = build.compiler()
    except build.NoCompiler as error:
        return Finding("C++ compiler", "none", str(error))
    probe = [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(probe, input=b"#include <span>", capture_output=True, check=False).returncode:
        return Finding(
            "C++ compiler", shlex.join(command), "it must support C++20: install g++ 10 or later, or set CXX"
        )
    banner = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False).stdout
    return Finding("C++ compiler", banner.partition("\n")[0])


def _devices() -> dict[str, str]:
    found = {"cpu": platform.machine()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index}"] = f"{gpu.name}, {gpu.gcnArchName if torch.version.hip else f'sm_{gpu.major}{gpu.minor}'}"
    if importlib.util.find_spec("habana_frameworks"):
        found["hpu:0"] = "the Gaudi bridge is installed"
    return found


def _cache() -> Finding:
    cache = workers.cache()
    root, size = cache.root, sum(status.st_size for _, status in cache.files())
    is_writable = os.access(root, os.W_OK) and root.parent == workers.cache_folder().parent
    remedy = "" if is_writable else "set TORCHINDUCTOR_CACHE_DIR to a folder that you can write to"
    return Finding("cache", f"{root}, {size / 2**20:.1f} MB", remedy)


def _trial(device: str) -> Finding:
    """Rotating inputs and kept outputs, which is what a faulty replay would get wrong."""
    try:
        if device.startswith("hpu"):
            importlib.import_module("habana_frameworks.torch")
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True).to(device)
        inputs, before = list(torch.randn(8, 2, 16, 64, device=device)), status.counters()
        with torch.no_grad():
            fast = torch.compile(layer, backend="inductor_ext", options={"strict": True})
            torch.testing.assert_close([*map(fast, inputs)], [*map(layer, inputs)], rtol=1e-3, atol=1e-3)
    except Exception as error:
        return Finding(f"run on {device}", f"{type(error).__name__}: {error}", "report this output as a bug")
    return Finding(f"run on {device}", f"matches eager, with {(status.counters() - before)['replays']} replays")


def findings(run: bool) -> Iterator[Finding]:
    yield from _versions()
    yield _compiler()
    devices = _devices()
    yield from (Finding(f"device {name}", state) for name, state in devices.items())
    for name, language in languages.LANGUAGES.items():
        absent = languages.why_absent(name)
        needed = language.compiler or f"the module {language.module}"
        yield Finding(f"language {name}", f"unavailable: its overrides need {needed}" if absent else "available")
    yield _cache()
    yield from map(_trial, devices if run else ())


def main(run: bool) -> int:
    is_healthy = True
    for subject, state, remedy in findings(run):
        print(f"{subject:<18}{state}" + (f"\n{'':<18}PROBLEM: {remedy}" if remedy else ""), flush=True)
        is_healthy &= not remedy
    return int(not is_healthy)
