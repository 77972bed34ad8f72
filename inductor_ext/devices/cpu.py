"""The CPU."""

from . import Host

DEVICE = Host()
