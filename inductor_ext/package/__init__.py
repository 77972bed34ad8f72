"""`.pt2` packages. Loading one imports nothing of torch's compiler."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loading import PackagedModel


def aoti_compile_and_package(
    exported: Any,
    *,
    package_path: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    target: str | None = None,
    standalone: bool = False,
) -> str:
    """Compiles a `torch.export` program, or a dict of them by name, to an AOTInductor package. Returns its path.

    `target` is a GPU such as "sm_90" or "gfx942", which this machine need not have, or "avx2" or "avx512".
    A `standalone` package runs on a GPU with neither torch nor Python.
    """
    from .writing import write_package

    return write_package(exported, package_path, options or {}, target, standalone)


def aoti_load_package(
    path: str | os.PathLike[str], model_name: str = "model", *, device: Any = None
) -> "PackagedModel":
    """Returns a callable with the exported signature. A package holds native code, so load only one that you trust."""
    from .loading import load

    return load(path, model_name, device)
