"""Ops on the state of torch's default generators, with which a checkpointed random op draws its numbers again."""

import torch

from .values import library

library.define("random_state(Device device) -> Tensor")
library.define("set_random_state(Tensor state, Device device) -> ()")
GET, SET = torch.ops.inductor_ext.random_state.default, torch.ops.inductor_ext.set_random_state.default


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def _set(state: torch.Tensor, device: torch.device) -> None:
    _generator(device).set_state(state)


library.impl(GET, lambda device: _generator(device).get_state(), "CompositeExplicitAutograd")
library.impl(SET, _set, "CompositeExplicitAutograd")
