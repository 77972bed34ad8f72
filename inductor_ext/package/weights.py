"""Writes the weights of a package's models, each storage once."""

import concurrent.futures
from collections.abc import Sequence
from typing import IO

import torch

from ..codegen import package as tables
from ..inductor.values import dtype_name, storage_of

_ALIGNMENT, _CHUNK = 64, 32 << 20


class WeightWriter:
    """It writes on a thread of its own, while the models compile."""

    def __init__(self, file: IO[bytes], thread: concurrent.futures.Executor) -> None:
        self.file, self.thread, self.end = file, thread, 0
        self.stored: dict[int | None, tuple[int, int, concurrent.futures.Future[int], torch.Tensor]] = {}

    def _write(self, data: torch.Tensor, padding: int) -> int:
        """Returns the sum of its 64-bit words."""
        total = 0
        for start in range(0, len(data), _CHUNK):
            chunk = data[start : start + _CHUNK].cpu()
            if start + _CHUNK >= len(data):
                chunk = torch.cat([chunk, chunk.new_zeros(padding)])
            total += int(chunk.numpy().view("uint64").sum())
            self.file.write(chunk.numpy().data)
        return total % 2**64

    def add(self, tensor: torch.Tensor) -> None:
        if storage_of(tensor) not in self.stored:
            data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            padding = -len(data) % _ALIGNMENT
            writing = self.thread.submit(self._write, data, padding)
            self.stored[storage_of(tensor)] = self.end, len(data) + padding, writing, data
            self.end += len(data) + padding

    def tables(self, weights: Sequence[tuple[torch.Tensor, int]]) -> tuple[list[tables.Storage], list[tables.Constant]]:
        """For one model, whose tensors each come with their device."""
        storages: dict[tables.Storage, int] = {}
        constants = []
        for tensor, device in weights:
            self.add(tensor)
            offset, nbytes, writing, _ = self.stored[storage_of(tensor)]
            index = storages.setdefault(tables.Storage(offset, nbytes, device, writing.result()), len(storages))
            start = tensor.storage_offset() * tensor.itemsize
            constants.append(
                tables.Constant(index, start, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())
            )
        return list(storages), constants
