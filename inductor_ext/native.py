"""Kernels in C++, CUDA or HIP that include only `<inductor_ext/native.h>`."""

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import OverrideError
from .overrides import languages

if TYPE_CHECKING:
    from .wrappers.native import NativeSource

_SUFFIXES = {".cu": "cuda", ".hip": "hip"}


@dataclasses.dataclass(frozen=True)
class NativeKernel:
    code: "NativeSource"

    @property
    def language(self) -> str:
        return self.code.language

    def __call__(self, *args: Any, like: Any = None, **kwargs: Any) -> Any:
        """`like` is a tensor, or a tuple of them, shaped as the results are. An override's op supplies it."""
        from .inductor import foreign

        return foreign.call_native(self.code, [*args, *kwargs.values()], like)


def native_kernel(
    source: str | os.PathLike[str], function: str, *, language: str | None = None, replay: bool = True
) -> NativeKernel:
    """`source` is the text itself, or a file's path. It is built when it is first needed.

    Pass `replay=False` if the function must run on the host at every call, and not only launch the same GPU work.
    """
    from .wrappers import native

    if not re.fullmatch(r"\w+(::\w+)*", function, re.ASCII):
        raise OverrideError(f"{function!r} is not the name of a C++ function")
    if isinstance(source, str) and "{" in source:
        text, file = source, f"<{function}>"
        guessed = "cuda" if "__global__" in text else "cpp"
    else:
        path = Path(source).expanduser().resolve()
        text, file, guessed = path.read_text("utf-8-sig"), str(path), _SUFFIXES.get(path.suffix.lower(), "cpp")
    language = languages.parse(language or guessed)
    if language not in ("cpp", "cuda", "hip"):
        raise OverrideError(f"a native kernel is written in cpp, cuda or hip, not {language}")
    code = native.NativeSource(text, function, language, file, replay)
    native.sources[code.key] = code
    return NativeKernel(code)
