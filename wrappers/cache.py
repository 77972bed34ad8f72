"""A private folder of built files, each named by a hash of what made it, written atomically and checked before use.

A file's checksum follows its last byte, where neither a loader nor a linker looks.
"""

import atexit
import contextlib
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_IN_USE_SECONDS = 60  # another process may be about to open a file that it has just looked up


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:32]


def sealed(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


def unsealed(path: Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    with contextlib.suppress(OSError):
        whole = path.read_bytes()
        data = whole[:-_CHECKSUM_BYTES]
        if hashlib.sha256(data).digest() == whole[-_CHECKSUM_BYTES:]:
            return data
    return None


@functools.cache
def _spare(root: Path) -> Path:
    """Stands in for a folder that cannot be written, until the process ends."""
    log.warning("inductor_ext cannot use the cache folder %s, so the next process will compile again", root)
    folder, owner = tempfile.mkdtemp(prefix="inductor_ext-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    _spares[root] = Path(folder)
    return _spares[root]


_spares: dict[Path, Path] = {}


def _is_private(folder: Path) -> bool:
    """Whoever can write to a cache can run code in its users' processes."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        return False
    if status.st_mode & 0o077:
        with contextlib.suppress(OSError):
            folder.chmod(status.st_mode & 0o700)
    return True


def _write(path: Path, data: bytes) -> Path:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix="draft-", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.replace(file.name, path)
        except BaseException:
            os.unlink(file.name)
            raise
    return path


class Cache:
    def __init__(self, root: Path) -> None:
        """A folder that is someone else's, or that others can write to, is left for one beside it."""
        folders = (root, root.with_name(f"{root.name}-{os.geteuid()}"))
        self.root = next(filter(_is_private, folders), None) or _spare(root)

    def _find(self, name: str) -> tuple[Path, bytes] | None:
        for folder in filter(None, (self.root, _spares.get(self.root))):
            if (data := unsealed(folder / name)) is not None:
                with contextlib.suppress(OSError):
                    os.utime(folder / name)
                return folder / name, data
        return None

    def _store(self, name: str, data: bytes) -> Path:
        try:
            return _write(self.root / name, data)
        except OSError:
            return _write(_spare(self.root) / name, data)

    def read(self, name: str) -> bytes | None:
        found = self._find(name)
        return found[1] if found else None

    def write(self, name: str, data: bytes) -> Path:
        return self._store(name, sealed(data))

    def file(self, name: str, make: Callable[[Path], object], *, slow: bool = False) -> Path:
        """If there is no intact file, `make` writes one to the path given, in an empty folder.

        Processes take turns to make one that is `slow`, so that only the first does.
        """
        if found := self._find(name):
            return found[0]
        with contextlib.ExitStack() as stack:
            if slow:
                with contextlib.suppress(OSError):
                    stack.enter_context(filelock.FileLock(self.root / f"{name.partition('-')[0]}.lock"))
                if found := self._find(name):
                    return found[0]
            draft = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
            make(draft)
            return self.write(name, draft.read_bytes())

    def text(self, name: str, content: str) -> Path:
        """For a compiler or a person to read, so it has no checksum."""
        path, data = self.root / name, content.encode()
        with contextlib.suppress(OSError):
            if path.read_bytes() == data:
                os.utime(path)
                return path
        return self._store(name, data)

    def files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.root.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and path.suffix != ".lock":
                    yield path, path.stat()

    def trim(self, limit: int, spare_seconds: float = _IN_USE_SECONDS) -> None:
        """Removes the least recently used files, until the rest fit in `limit` bytes."""
        files = sorted(self.files(), key=lambda pair: pair[1].st_mtime)
        excess = sum(status.st_size for _, status in files) - limit
        for path, status in files:
            is_orphan = path.name.startswith("draft-")  # its writer was killed
            if (excess > 0 or is_orphan) and time.time() - status.st_mtime >= spare_seconds:
                with contextlib.suppress(OSError):
                    path.unlink()
                excess -= status.st_size
