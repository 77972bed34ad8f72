"""The kernel of `profiler.marker()`."""

import triton


@triton.jit
def inductor_ext_marker() -> None:
    pass
