"""Reads a package, with no torch. docs/packages.md describes the format."""

import contextlib
import ctypes
import hashlib
import json
import os
import platform
import struct
import threading
import weakref
import zipfile
from collections.abc import Iterator
from typing import Any

from ..errors import PackageError, nearest

FORMAT = 1
MANIFEST = "extra/inductor_ext.json"
WEIGHTS = "data/constants/weights.bin"

_lock = threading.Lock()
_libraries: dict[bytes, ctypes.CDLL] = {}


def model_entry(name: str, suffix: str) -> str:
    return f"data/aotinductor/{name}/{name}.wrapper{suffix}"


def _memory_file() -> int:
    """Conda's Python is built without `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"inductor_ext package", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class Archive:
    def __init__(self, zipped: zipfile.ZipFile, path: str) -> None:
        self.zipped, self.path = zipped, path
        self.entries = {info.filename.partition("/")[2]: info for info in zipped.infolist()}
        if MANIFEST not in self.entries:
            raise PackageError(f"inductor_ext did not write {path}: try torch._inductor.aoti_load_package")
        self.manifest = json.loads(zipped.read(self.entries[MANIFEST]))
        if self.manifest["format"] > FORMAT:
            raise PackageError(
                f"{path} is of format {self.manifest['format']}, and this inductor_ext reads up to {FORMAT}: upgrade it"
            )

    def model(self, name: str) -> dict[str, Any]:
        if name not in (models := self.manifest["models"]):
            raise PackageError(f"{self.path} has no model {name!r}, but {', '.join(models)}.{nearest(name, models)}")
        return dict(models[name])

    def weights_offset(self) -> int:
        """The weights are read where they lie, so nothing is extracted."""
        info = self.entries[WEIGHTS]
        if info.compress_type != zipfile.ZIP_STORED:
            raise PackageError(f"{self.path} was compressed after it was written: store its entries as they were")
        with open(self.path, "rb") as file:
            lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, info.header_offset + 26))
        return info.header_offset + 30 + sum(lengths)

    def library(self, name: str) -> ctypes.CDLL:
        """It is loaded from memory, once. The file stays open, because the loader knows a library by its path."""
        if self.manifest["machine"] != platform.machine():
            raise PackageError(f"{self.path} is for {self.manifest['machine']} processors, not {platform.machine()}")
        data = self.zipped.read(self.entries[model_entry(name, ".so")])
        with _lock:
            if (key := hashlib.sha256(data).digest()) not in _libraries:
                with open(_memory_file(), "wb", closefd=False) as file:
                    file.write(data)
                try:
                    _libraries[key] = ctypes.CDLL(f"/proc/self/fd/{file.name}")
                except OSError as error:
                    os.close(int(file.name))
                    raise PackageError(f"{self.path} cannot be loaded on this system: {error}") from None
            return _libraries[key]


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    path = os.path.expanduser(path)
    try:
        with zipfile.ZipFile(path) as zipped:
            yield Archive(zipped, path)
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError, UnicodeDecodeError, struct.error, EOFError) as error:
        raise PackageError(f"{path} is truncated or damaged, or is not a package: {error}") from None


def checked(message: bytes | None, kind: type[Exception] = RuntimeError) -> None:
    if message is not None:
        raise kind(message.decode(errors="replace"))


class Instance:
    """A model of a package, with its weights in memory."""

    def __init__(self, archive: Archive, name: str, device: int) -> None:
        self.library = archive.library(name)
        self.handle = ctypes.c_void_p()
        create = self.function("ix_create", ctypes.c_char_p, ctypes.c_uint64, ctypes.c_int32, ctypes.c_void_p)
        checked(
            create(os.fsencode(archive.path), archive.weights_offset(), device, ctypes.byref(self.handle)), PackageError
        )
        weakref.finalize(self, self.library.ix_destroy, self.handle).atexit = False

    def function(self, name: str, *types: Any) -> Any:
        """One that returns an error's message, or None. It runs without the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_char_p, *types)((name, self.library))

    def counters(self) -> dict[str, int]:
        counts = (ctypes.c_int64 * 2)()
        self.library.ix_counters(counts)
        return {"recordings": counts[0], "replays": counts[1]}
