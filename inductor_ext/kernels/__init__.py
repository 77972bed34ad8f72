"""The Triton kernels that ship with the package."""
