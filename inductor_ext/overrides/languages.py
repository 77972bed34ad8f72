"""The kernel languages that an override can be written in. Probing one never imports it."""

import importlib.util
import os
import shutil
import sys
from typing import NamedTuple

from ..errors import OverrideError, nearest


class Language(NamedTuple):
    module: str | None = None
    compiler: str | None = None
    opaque: bool = False  # cannot be traced, so it is called with real tensors at run time


LANGUAGES = {
    "python": Language(),
    "triton": Language(module="triton"),
    "cpp": Language(),
    "cuda": Language(compiler="nvcc"),
    "hip": Language(compiler="hipcc"),
    "helion": Language(module="helion", opaque=True),
    "cutedsl": Language(module="cutlass", opaque=True),
    "flydsl": Language(module="flydsl", opaque=True),
}
_SPELLINGS = {"c++": "cpp", "pytorch": "python", "torch": "python", "cute": "cutedsl", "rocm": "hip"}
_TOOLKITS = {"nvcc": ("CUDA_HOME", "/usr/local/cuda"), "hipcc": ("ROCM_PATH", "/opt/rocm")}


def spelled(name: str) -> str:
    name = "".join(name.lower().replace("_", " ").replace("-", " ").split())
    return _SPELLINGS.get(name, name)


def parse(name: str) -> str:
    if spelled(name) not in LANGUAGES:
        raise OverrideError(f"there is no kernel language {name!r}.{nearest(spelled(name), LANGUAGES)}")
    return spelled(name)


def find_compiler(name: str) -> str | None:
    variable, usual = _TOOLKITS[name]
    return shutil.which(name) or shutil.which(name, path=os.path.join(os.environ.get(variable, usual), "bin"))


def why_absent(name: str) -> str | None:
    language = LANGUAGES[name]
    if language.module and not (sys.modules.get(language.module) or importlib.util.find_spec(language.module)):
        return f"{name} is not installed"
    if language.compiler and not find_compiler(language.compiler):
        return f"{language.compiler} is not installed"
    return None
