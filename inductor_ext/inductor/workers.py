"""The threads that run compilers, and the folder that they write to."""

import concurrent.futures
import functools
import os
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

from ..wrappers.cache import Cache


@functools.cache
def pool() -> concurrent.futures.ThreadPoolExecutor:
    """Threads suffice: g++ and ptxas are processes, and Triton's passes let go of the GIL."""
    return concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="inductor_ext")


os.register_at_fork(after_in_child=pool.cache_clear)


def cache() -> Cache:
    return Cache(Path(cache_dir(), "inductor_ext"))
