"""AMD GPUs."""


def translate(source: str) -> str:
    """CUDA source as HIP."""
    from torch._inductor.codegen.aoti_hipify_utils import maybe_hipify_code_wrapper

    return maybe_hipify_code_wrapper(source, force_hipify=True)
