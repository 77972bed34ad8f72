"""Runs Triton's compiler. Its own cache is passed by: that loads a truncated file, and first hashes all of Triton."""

import pickle
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler import ASTSource, make_backend

from ..wrappers.cache import Cache, digest
from . import keys


class Binary(NamedTuple):
    source: ASTSource
    image: bytes
    metadata: types.SimpleNamespace


def _compile(source: ASTSource, target: Any, given: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(dict(given))
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    code = source.make_ir(target, options, functions, backend.get_module_map(), context)
    metadata = {"target": target, **vars(options)}
    for stage in stages.values():
        code = stage(code, metadata)
    return code, metadata


def build(cache: Cache, text: str, source: ASTSource, target: Any, options: Mapping[str, Any]) -> Binary:
    """`text` stands for the kernel's code, with all that it calls outside torch and this package."""
    given = source.signature, source.constants, source.attrs, target, options, get_cache_invalidating_env_vars()
    name = f"binary-{digest(text, repr(given), triton.__version__, keys.software())}.pickle"
    if (data := cache.read(name)) is None:
        cache.write(name, data := pickle.dumps(_compile(source, target, options)))
    image, metadata = pickle.loads(data)
    return Binary(source, image, types.SimpleNamespace(**metadata))
