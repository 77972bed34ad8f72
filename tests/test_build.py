import ast
import ctypes
import gc
import time

import pytest

from inductor_ext.codegen import cpp
from inductor_ext.inductor import workers
from inductor_ext.wrappers import build
from inductor_ext.wrappers.cache import Cache

AWKWARD = 'it\'s "a" $(name) \\ naïve'
SOURCE = f"#include <ix/program.h>\nIX_EXPORT const char* text() {{ return {cpp.string(AWKWARD)}; }}"


def test_text_and_paths_stay_text(tmp_path):
    library = ctypes.CDLL(build.build_wrapper(Cache(tmp_path / AWKWARD), SOURCE))
    library.text.restype = ctypes.c_char_p
    assert library.text().decode() == AWKWARD


def test_a_library_is_built_once_and_again_if_damaged(tmp_path, monkeypatch):
    cache = Cache(tmp_path)
    path = build.build_wrapper(cache, SOURCE)
    whole = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "false")
        assert build.build_wrapper(cache, SOURCE) == path
    path.write_bytes(whole[: len(whole) // 2])
    assert build.build_wrapper(cache, SOURCE).read_bytes() == whole


def test_a_failing_compiler_is_quoted_and_leaves_nothing(tmp_path):
    with pytest.raises(build.BuildError, match="nonsense"):
        build.build_wrapper(Cache(tmp_path), "nonsense")
    assert not list(tmp_path.rglob("*.so"))


def test_threads_may_parse_while_the_collector_runs():
    def parse(depth):
        return parse(depth - 1) if depth else len(ast.parse("x = [1, 2]\n" * 300).body)

    def switch_threads(*_):
        time.sleep(1e-4)

    gc.callbacks.append(switch_threads)
    try:
        assert set(workers.pool().map(parse, range(20))) == {300}
    finally:
        gc.callbacks.remove(switch_threads)
