"""Process-wide PyTorch settings. A job sets them for its process, and `backflow.measure` only temporarily."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from backflow.errors import BackflowError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def retain_freed_memory() -> None:
    """By default glibc returns large blocks to the system, so every step would incur page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def open_device(name: str, threads: int, deterministic: bool = True, tf32: bool = False) -> torch.device:
    retain_freed_memory()
    torch.set_num_threads(threads)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic cuBLAS needs
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    allocated_gpus = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")
    if name == "cpu" or (name == "auto" and not allocated_gpus and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        reason = "SLURM allotted a GPU" if name == "auto" and allocated_gpus else f"device={name} asks for a GPU"
        raise BackflowError(
            f"{reason}, but none is usable on {platform.node()}: {str(error).splitlines()[0]} "
            "Check the NVIDIA driver and PyTorch's CUDA version, or run with device=cpu."
        ) from error
    return device


@contextmanager
def use_deterministic_kernels() -> Iterator[None]:
    """Without this, two branches with the same batches would differ on a GPU. The caller's settings are restored."""
    is_enabled, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    options: Any = torch.utils.deterministic
    fills_memory = options.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not is_enabled)
    options.fill_uninitialized_memory = fills_memory and is_enabled
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)
        options.fill_uninitialized_memory = fills_memory
