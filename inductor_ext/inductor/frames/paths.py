"""Routes through Python objects, which the adapter follows on each call."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Access(enum.IntEnum):
    DICT_ITEM = 0  # ignores a subclass's `__getitem__`
    ITEM = 1
    ATTRIBUTE = 2
    OWN_ATTRIBUTE = 3  # ignores `__getattribute__` and `__getattr__`
    INSTANCE_DICT = 4
    TYPE = 5
    TYPE_DICT = 6
    MRO = 7
    LENGTH = 8  # of a dict, list or tuple
    KEYS = 9  # of a dict, as a tuple


class Path(NamedTuple):
    """A step from one object to the next, what must be true of that, and the steps from there."""

    access: Access = Access.ITEM  # a root takes no step
    key: Any = None
    absent: bool = False  # the step must find nothing
    type: int = 0  # an address, so that a path keeps no class and no object alive
    identity: int = 0
    constant: tuple[Any] | None = None
    # A tensor of the same kind, then its sizes and strides, with -1 for any. `type` must be set as well.
    tensor: tuple[torch.Tensor, Sequence[int]] | None = None
    slot: int = -1  # where the object is collected. Paths with the same slot must lead to one object
    children: Sequence["Path"] = ()
