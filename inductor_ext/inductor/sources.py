"""Edits the source of a Triton kernel that Inductor has written, mostly for how our wrapper launches it."""

import ast
import re
from typing import NamedTuple

from ..codegen.abreast import BESIDE

RUNG = "RUNG"  # see builtin.templates.Rung
_COMBINE = re.compile(r"triton_helpers\.online_softmax_combine\(\s*(\w+, \w+, \w+), (?:True|False)\s*\)")


class Edits(NamedTuple):
    dependent_launch: bool
    online_softmax: bool


class Source(NamedTuple):
    text: str
    added: dict[str, str]  # the new parameters, and their types
    waits: bool  # so it may start before the kernel before it ends
    is_builtin: bool

    def only_reads(self, parameter: str) -> bool:
        return bool(re.fullmatch(r"in_ptr\d+|arg_(?!OUT)\w+" if self.is_builtin else r"in_ptr\d+", parameter))


def _with_one_exponential(text: str) -> str:
    """Where a torch release takes two for each element, its arithmetic bounds a long softmax."""
    text, count = _COMBINE.subn(r"running_softmax(\1)", text)
    return text + "\nfrom inductor_ext.kernels.common import running_softmax\n" * bool(count)


def edited(text: str, name: str, edits: Edits) -> Source:
    """A built-in kernel has its own wait, and a global that stands for each parameter until it is added here."""
    is_builtin = "from inductor_ext.kernels" in text
    head, found, _ = text.partition(f"\ndef {name}(")
    if not found or "custom_kernel=True" in head or "launch_cooperative_grid': True" in head:
        return Source(text, {}, False, False)
    text, dependent_launch = _with_one_exponential(text) if edits.online_softmax else text, edits.dependent_launch
    added = {RUNG: "constexpr"} if is_builtin and "\nLADDER = " in text else {}
    if not (added or dependent_launch):
        return Source(text, {}, False, is_builtin)
    function = next(each for each in ast.parse(text).body if isinstance(each, ast.FunctionDef) and each.name == name)
    lines = text.split("\n")
    first, last = function.lineno - 1, function.end_lineno or len(lines)
    if dependent_launch:
        if not any(isinstance(each, ast.Return) for each in ast.walk(function)):
            added[BESIDE] = "i32"
            lines.insert(last, f"    _ix.catch_up({BESIDE})")
        if not is_builtin:
            lines.insert(first + 1, f"    _ix.wait(True, {BESIDE if BESIDE in added else 0})")
        lines.append("from inductor_ext.kernels import common as _ix\n")
    more = "".join(f", {each}: tl.constexpr" if kind == "constexpr" else f", {each}" for each, kind in added.items())
    lines[first] = f"{lines[first].rstrip().removesuffix('):')}{more}):"
    return Source("\n".join(lines), added, dependent_launch, is_builtin)
