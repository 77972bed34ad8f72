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
COMMON = ("-fPIC", "-pipe", "-fvisibility=hidden", "-ffp-contract=off", f"-I{INCLUDE}")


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
    if not (found := shutil.which(command[0])):
        raise NoCompiler(f"the C++ compiler {command[0]!r} was not found: install g++, or set CXX to a compiler")
    return [os.path.abspath(found), *command[1:]]


@functools.cache
def sources_digest(*folders: Path) -> str:
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.suffix in (".h", ".cpp"))
    return digest(*(file.read_bytes() for file in files))


@functools.cache
def platform_digest() -> str:
    return digest(platform.machine(), *platform.libc_ver(), sources_digest(INCLUDE))


def run_compiler(arguments: Sequence[str | Path], program: Sequence[str] = (), folder: Path | None = None) -> None:
    command = [*(program or compiler()), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, cwd=folder)
    if done.returncode:
        raise BuildError(f"the C++ compiler failed ({done.returncode}):\n{shlex.join(command)}\n{done.stderr[-4000:]}")


def build_once(
    cache: Cache,
    name: str,
    source: Path,
    flags: Sequence[str],
    *depends_on: str,
    translation: Translation | None = None,
) -> Path:
    """Builds what all graphs share. `name` ends in .so or .o.

    `depends_on` stands for the source and every header that it includes but our public ones. A translation applies to
    all files in the source's folder.
    """
    key = digest(platform_digest(), *flags, *depends_on, translation.key if translation else "")
    stem, suffix = os.path.splitext(name)

    def make(output: Path) -> None:
        if translation:
            for file in source.parent.iterdir():
                output.with_name(file.name).write_text(translation.apply(file.read_text()))
        given = output.with_name(source.name) if translation else source
        run_compiler(["-c" if suffix == ".o" else "-shared", *COMMON, given, *flags, "-o", output])

    return cache.file(f"{stem}-{key}{suffix}", make, slow=True)


def wrapper_source(cache: Cache, source: str) -> Path:
    return cache.text(f"wrapper-{digest(source)}.cpp", source)


def link_wrapper(output: Path, source: str, images: Sequence[bytes] = (), linked: Sequence[str | Path] = ()) -> None:
    """Builds in the output's folder. A wrapper is tables and calls, which an optimiser would only take longer over."""
    output.with_name("wrapper.cpp").write_text(source)
    for index, image in enumerate(images):
        output.with_name(f"image{index}.bin").write_bytes(image)
    run_compiler(["-shared", *COMMON, "-std=c++17", "-O0", "wrapper.cpp", *linked, "-o", output], folder=output.parent)


def build_wrapper(cache: Cache, source: str, images: Sequence[bytes] = (), linked: Sequence[str | Path] = ()) -> Path:
    """One library, with the GPU kernels' `images` in it. `linked` has cached objects and the linker's flags."""
    key = digest(
        platform_digest(), source, *images, *(each.name if isinstance(each, Path) else each for each in linked)
    )
    return cache.file(f"wrapper-{key}.so", lambda output: link_wrapper(output, source, images, linked))


def needing(cache: Cache, soname: str) -> list[str | Path]:
    """What makes a library depend on one that its process has loaded. An empty stand-in is quicker to link."""

    def make(output: Path) -> None:
        run_compiler(["-shared", "-nostdlib", f"-Wl,-soname,{soname}", "-x", "c", os.devnull, "-o", output])

    return ["-Wl,--no-as-needed", cache.file(f"stub-{digest(platform_digest(), soname)}.so", make), "-Wl,--as-needed"]


def build_runtime(
    cache: Cache, flags: Sequence[str], translation: Translation | None = None, name: str = "runtime.so"
) -> Path:
    source, flags = (RUNTIME / name).with_suffix(".cpp"), ["-std=c++17", "-O2", "-pthread", *flags]
    return build_once(cache, name, source, flags, sources_digest(RUNTIME), translation=translation)
