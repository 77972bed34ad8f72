"""Builds wrappers and the runtime with the system's C++ compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .cache import Cache, digest

INCLUDE = Path(__file__).resolve().parent / "include"
RUNTIME = INCLUDE.parent / "runtime"


class BuildError(RuntimeError):
    pass


class NoCompiler(BuildError):
    pass


class Translation(NamedTuple):
    """From CUDA source to another vendor's. `key` stands for it in a cache, so a hit never calls it."""

    apply: Callable[[str], str]
    key: str


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or [shutil.which("g++") or "c++"]
    if shutil.which(os.environ.get("CXX", "")):  # a path with spaces, unquoted
        command = [os.environ["CXX"]]
    if not shutil.which(command[0]):
        raise NoCompiler(f"the C++ compiler {command[0]!r} was not found: install g++, or set CXX to a compiler")
    return command


@functools.cache
def sources_digest(*folders: Path) -> str:
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.suffix in (".h", ".cpp"))
    return digest(*(file.read_bytes() for file in files))


def platform_digest() -> str:
    return digest(platform.machine(), *platform.libc_ver(), sources_digest(INCLUDE))


def run_compiler(arguments: Sequence[str | Path], program: Sequence[str] = ()) -> None:
    command = [*(program or compiler()), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"the C++ compiler failed ({done.returncode}):\n{shlex.join(command)}\n{done.stderr[-4000:]}")


def shared_library(
    cache: Cache,
    stem: str,
    source: Path,
    flags: Sequence[str],
    *depends_on: str,
    translation: Translation | None = None,
) -> Path:
    """`depends_on` stands for the source and every header that it includes but our public ones.

    A translation applies to all files in the source's folder.
    """
    key = digest(platform_digest(), *flags, *depends_on, translation.key if translation else "")
    common = ["-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-ffp-contract=off", f"-I{INCLUDE}"]

    def make(output: Path) -> None:
        if translation:
            for file in source.parent.iterdir():
                output.with_name(file.name).write_text(translation.apply(file.read_text()))
        run_compiler([*common, output.with_name(source.name) if translation else source, *flags, "-o", output])

    return cache.library(f"{stem}-{key}.so", make)


def wrapper_source(cache: Cache, source: str) -> Path:
    return cache.text(f"wrapper-{digest(source)}.cpp", source)


def build_wrapper(cache: Cache, source: str) -> Path:
    """A wrapper is tables and calls, which an optimiser would only take longer over."""
    return shared_library(cache, "wrapper", wrapper_source(cache, source), ["-std=c++17", "-O0"], source)


def build_runtime(cache: Cache, flags: Sequence[str], translation: Translation | None = None) -> Path:
    flags = ["-std=c++17", "-O2", "-pthread", *flags]
    return shared_library(
        cache, "runtime", RUNTIME / "runtime.cpp", flags, sources_digest(RUNTIME), translation=translation
    )
