"""`gpu_compile_for`."""

import contextlib
from collections.abc import Iterator

from ._native import ops


@contextlib.contextmanager
def gpu_compile_for(architecture: str) -> Iterator[None]:
    """Fills the kernel cache for a GPU that need not be present, such as "sm_90" or "gfx942".

    Inside the block, this thread's calls on CPU tensors compile the kernels that such a GPU would run, and then
    compute their results on the CPU.
    """
    previous_architecture = ops.gpu_compile_for(architecture)
    try:
        yield
    finally:
        ops.gpu_compile_for(previous_architecture)
