"""Intel Gaudi."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import Delegate

_lock = threading.Lock()


@functools.cache  # which keeps no failure, so the next graph tries again
def _started() -> Callable[..., Any]:
    try:
        importlib.import_module("habana_frameworks.torch")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("habana_frameworks"):
            raise
        message = "a graph on hpu needs the Gaudi bridge: install the package 'habana-torch-plugin'"
        raise ImportError(message, name="habana_frameworks") from error
    torch.hpu.init()
    return torch._dynamo.lookup_backend("hpu_backend")


def _start() -> Callable[..., Any]:
    with _lock:
        return _started()


DEVICE = Delegate(_start)
