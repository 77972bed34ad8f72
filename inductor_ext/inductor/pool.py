"""The private memory pool that library ops allocate from while they are recorded."""

import torch


class RecordingPool:
    """Called by the adapter, with the GIL held from `begin` to `end`."""

    _released = False  # torch keeps a released pool's memory until its cache is emptied

    def __init__(self, device: int) -> None:
        self.device = device
        self.id = torch.cuda.graph_pool_handle()
        self.uses = 0
        self._release = torch._C._cuda_releasePool  # module globals may be gone by the time of __del__
        if RecordingPool._released:
            RecordingPool._released = False
            torch.cuda.empty_cache()

    def begin(self, stream: int) -> None:
        self.reserved = torch.cuda.memory_reserved(self.device)
        self.previous = torch.cuda.current_stream(self.device)
        torch.cuda.set_stream(torch.cuda.ExternalStream(stream, self.device))
        try:
            torch._C._cuda_beginAllocateCurrentStreamToPool(self.device, self.id)
        except RuntimeError:
            torch.cuda.set_stream(self.previous)
            raise
        self.uses += 1

    def end(self) -> int:
        """Returns the bytes by which the pool grew."""
        torch._C._cuda_endAllocateToPool(self.device, self.id)
        torch.cuda.set_stream(self.previous)
        return max(torch.cuda.memory_reserved(self.device) - self.reserved, 0)

    def __del__(self) -> None:
        for _ in range(self.uses):
            self._release(self.device, self.id)
            type(self)._released = True
