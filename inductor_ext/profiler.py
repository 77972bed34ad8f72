"""Landmarks for a GPU trace."""

import functools
from typing import Any

from .errors import require_triton


@functools.cache
def _kernel() -> Any:
    require_triton("profiler.marker()")
    from .kernels.marker import inductor_ext_marker

    return inductor_ext_marker


def marker() -> None:
    """Launches a kernel named `inductor_ext_marker`, which does nothing, on the current stream."""
    _kernel()[(1,)](num_warps=1)
