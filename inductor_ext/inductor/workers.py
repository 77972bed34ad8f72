"""The threads that run compilers, and the folder that they write to."""

import ast
import concurrent.futures
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from ..wrappers.cache import Cache


def _parse_one_at_a_time() -> None:
    """Before Python 3.11.8 and 3.12.2, `ast.parse` can fail if another thread parses meanwhile, as Triton's do."""
    parse, lock = inspect.unwrap(ast.parse), threading.RLock()

    @functools.wraps(parse)
    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return parse(*args, **kwargs)

    ast.parse = locked


@functools.cache
def pool() -> concurrent.futures.ThreadPoolExecutor:
    """Threads suffice: g++ and ptxas are processes, and Triton's passes let go of the GIL."""
    if (3, 11) <= sys.version_info < (3, 11, 8) or (3, 12) <= sys.version_info < (3, 12, 2):
        _parse_one_at_a_time()
    return concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="inductor_ext")


os.register_at_fork(after_in_child=pool.cache_clear)


def once(
    started: dict[Any, concurrent.futures.Future[Path]], key: Any, make: Callable[..., Path], *args: Any
) -> concurrent.futures.Future[Path]:
    """Starts a build, unless it is under way or its file is still there."""
    known = started.get(key)
    if known is None or (known.done() and (known.exception() or not known.result().exists())):
        started[key] = pool().submit(make, *args)
    return started[key]


def cache_folder() -> Path:
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(), "inductor_ext").absolute()


def cache() -> Cache:
    return Cache(cache_folder())
