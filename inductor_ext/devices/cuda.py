"""NVIDIA GPUs."""

from . import Gpu

DEVICE = Gpu(
    "nvidia",
    torch_library="libtorch_cuda.so",
    driver_library="libcuda.so.1",
    standalone_library="libcuda.so.1",
    records_library_ops=True,
)
