"""What `torch.compile` was asked for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .. import options, switches
from ..overrides import languages, registry
from ..overrides.selection import Selector, State
from . import builtin, settings


@dataclasses.dataclass(frozen=True)
class Request:
    mode: str | None
    given: Mapping[str, Any]
    kinds: frozenset[str]  # of the graph's devices

    def _options(self, scope: switches.Scope) -> tuple[dict[str, Any], dict[str, Any]]:
        return options.split({**self.given, **(scope.report.options if scope.report else {})})

    def state(self) -> State:
        registry.load_entry_points()
        return State.now(options.resolve(self._options(switches.scope.get())[0]), builtin.OVERRIDES)

    def patches(self, state: State) -> dict[str, Any]:
        return settings.patches(self.mode, self._options(state.scope)[1])

    @staticmethod
    def start(selector: Selector) -> None:
        """A graph from a cache calls these overrides without having traced them."""
        for entry in selector.state.overrides:
            if entry.group == registry.USER and languages.LANGUAGES[selector.language(entry)].opaque:
                from . import foreign

                foreign.callables[selector.fingerprint(entry).digest] = entry.function
