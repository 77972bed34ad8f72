"""AMD GPUs."""

import importlib
import re

import torch

from ..wrappers.build import BuildError, Translation
from . import Gpu

# What hipify misses, or maps to a name that HIP lacks.
_RENAMES = {
    r"cuGraph(\w+)": r"hipGraph\1",
    r"cuStream(\w*Captur\w+)": r"hipStream\1",
    r"CUgraph(|Exec|Node)": r"hipGraph\1_t",
    "CUstreamCaptureStatus": "hipStreamCaptureStatus",
    "CU_STREAM_CAPTURE_MODE_RELAXED": "hipStreamCaptureModeRelaxed",
    "CU_STREAM_CAPTURE_STATUS_NONE": "hipStreamCaptureStatusNone",
    "CU_STREAM_PER_THREAD": "hipStreamPerThread",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "CUmemoryPool": "hipMemPool_t",
    "CUmemPoolProps": "hipMemPoolProps",
    "CUmemPool_attribute": "hipMemPoolAttr",
    "CU_MEM_ALLOCATION_TYPE_PINNED": "hipMemAllocationTypePinned",
    "CU_MEM_LOCATION_TYPE_DEVICE": "hipMemLocationTypeDevice",
    "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD": "hipMemPoolAttrReleaseThreshold",
    "cuuint64_t": "unsigned long long",
}


def _translate(source: str) -> str:
    try:
        importlib.import_module("torch.utils.hipify.hipify_python")
    except ImportError as error:
        raise BuildError(
            f"building for an AMD GPU needs torch.utils.hipify, which failed to import: {error}"
        ) from error
    from torch._inductor.codegen.aoti_hipify_utils import maybe_hipify_code_wrapper

    for name, replacement in _RENAMES.items():
        source = re.sub(rf"\b{name}\b", replacement, source)
    return maybe_hipify_code_wrapper(source, force_hipify=True)


TO_HIP = Translation(_translate, key=f"{torch.__version__} {_RENAMES}")

DEVICE = Gpu(
    "amd",
    torch_library="libtorch_hip.so",
    driver_library="libtorch_hip.so",  # a look-up here finds the HIP runtime that torch itself loaded
    standalone_library="libamdhip64.so",
    records_library_ops=False,  # a recording must borrow rocBLAS's workspace, which no AMD GPU has confirmed to work
    flags=("-D__HIP_PLATFORM_AMD__", "-Wno-deprecated-declarations", "-Wno-unused-result"),
    translation=TO_HIP,
)
