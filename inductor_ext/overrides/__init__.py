"""The registry of overrides, and the order in which they are tried."""

from .registry import Override, _unconditional_masked, disabled, registered, remove

__all__ = ["Override", "_unconditional_masked", "disabled", "registered", "remove"]
