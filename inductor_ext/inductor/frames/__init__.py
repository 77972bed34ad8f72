"""Shortens, and corrects, what Dynamo does on each call before it reaches a compiled graph."""

import functools
import logging
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.guards import RootGuardManager
from torch._dynamo import convert_frame, package, symbolic_convert
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import CheckFunctionManager, GuardManagerWrapper

from .. import anticipation, host
from . import arguments, guards

log = logging.getLogger(__name__)

_FEWEST_GUARDS = 100  # that repay a second guard manager
_RESTATE_EVERY = 16  # times as many misses as before


class _Gate:
    """Lets through what a restatement of the guards accepts. Dynamo's own tree decides on the rest.

    The quick way has no Python of its own, in which Dynamo would take a Ctrl-C for a failed guard.
    """

    def __init__(self, root: Any, module: dict[str, Any]) -> None:
        self.root, self.module = root, module
        self.checks: list[Callable[..., bool]] = []
        self.misses, self.restate_at = 0, 1

    def guard(self) -> Callable[[dict[str, Any]], bool]:
        return functools.partial(host.adapter().admit, self.checks, self.decide, self.module)

    def decide(self, variables: dict[str, Any]) -> bool:
        if not self.root.check(variables):
            return False
        self.misses += 1
        if self.misses == self.restate_at:
            self._restate(variables)
        return True

    def _restate(self, variables: dict[str, Any]) -> None:
        try:
            checks = guards.restated(self.root, variables, self.module)
        except Exception as reason:
            log.info("Dynamo checks this frame's guards itself: %r", reason)
            return
        self.restate_at *= _RESTATE_EVERY
        if self.root.check(variables):  # another thread may have changed the model meanwhile
            self.checks[:] = checks


class _Gated(GuardManagerWrapper):
    """Dynamo's cache reads `root` once, and runs that on each call. All later readers get the whole tree."""

    @property
    def root(self) -> Any:
        self.__class__ = GuardManagerWrapper
        return self.gate


def _exactly(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Torch 2.11 skips a parameter's guard while its module is unchanged, and so misses `requires_grad_` and `to`."""
    with torch._dynamo.config.patch(
        skip_tensor_guards_with_matching_dict_tags=False,
        use_recursive_dict_tags_for_guards=False,
        use_lamba_guard_for_object_aliasing=False,
    ):
        return build(*args, **kwargs)


_exact_guards = functools.partial(_exactly, CheckFunctionManager)


@functools.cache
def load_exact_guards() -> None:
    """A precompiled frame's guards are built after its graph is loaded, by code that does not say whose they are."""
    package.load_guard_manager = functools.partial(_exactly, package.load_guard_manager)


def _quick_guards(code: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    made = _exact_guards(code, output, *args, **kwargs)
    if len(output.guards) >= _FEWEST_GUARDS:
        wrapper = made.guard_manager
        wrapper.gate = RootGuardManager()
        wrapper.gate.add_lambda_guard(_Gate(wrapper.root, output.global_scope).guard(), ["Dynamo's guards"], None)
        wrapper.__class__ = _Gated
    return made


def finish(quick: bool) -> None:
    """Takes part in the rest of the frame's compile, if Dynamo has one under way."""
    if getattr(symbolic_convert.tls, "current_tx", None) is None:
        return
    anticipation.install()
    enter = anticipation.until_compiled.enter_context
    enter(mock.patch.object(convert_frame, "CheckFunctionManager", _quick_guards if quick else _exact_guards))
    if quick:
        enter(mock.patch.object(PyCodegen, "make_call_generated_code", arguments.emit_call))
