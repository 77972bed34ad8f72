"""A folder of built files, each named by a hash of what made it, written atomically and checked before use."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()[:32]


def _is_intact(path: Path) -> bool:
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        return hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() == data[-_CHECKSUM_BYTES:]
    return False


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root

    def library(self, name: str, make: Callable[[Path], None]) -> Path:
        """A shared library, which `make` writes to the path given if there is no intact one.

        Its checksum follows its last byte, where the loader does not look. A truncated library would crash the loader.
        """
        path = self.root / name
        if _is_intact(path):
            return path
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=self.root) as folder:
            if not _is_intact(path):
                draft = Path(folder, name)
                make(draft)
                checksum = hashlib.sha256(draft.read_bytes()).digest()
                with draft.open("ab") as file:
                    file.write(checksum)
                draft.replace(path)
        return path

    def text(self, name: str, content: str) -> Path:
        path = self.root / name
        data = content.encode()
        if not path.exists() or path.read_bytes() != data:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.root, delete=False) as file:
                file.write(data)
            os.replace(file.name, path)
        return path
