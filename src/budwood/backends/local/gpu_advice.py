"""What a user is told whose trial wants a GPU that it has not been given."""

from __future__ import annotations

import re
from typing import Any

from budwood.protocol.events import AttemptEnded

_CURE = "pass gpus=1, or a fraction (--gpus on the command line)"
TORCH_WITHOUT_GPU = (
    "torch.cuda.is_available() is False, though the host has a GPU: a trial with gpus=0 sees "
    f"none. To use the GPU, {_CURE}. If the CPU is meant, set CUDA_VISIBLE_DEVICES to nothing"
)
SEVERAL_SLICES = (
    "a process can use only one MIG slice. Give gpus=1, or list only whole GPUs in "
    "CUDA_VISIBLE_DEVICES"
)

_NO_GPU_ERRORS = (
    "No (CUDA|HIP) GPUs are available",  # torch
    "deserialize object on a CUDA device",  # torch.load
    "only supported with GPUs, no GPUs found",  # torch.distributed
    "No supported gpu backend found",  # Lightning
    "CUDAAccelerator. can not run on your system",  # Lightning
    "no (CUDA|ROCm)-capable device is detected",  # The runtimes, as in CuPy and CatBoost
    "CUDA_ERROR_NO_DEVICE",  # The driver, as in JAX and Numba
)


def is_built_for_gpus(torch_version: Any) -> bool:
    """`torch_version` is the module `torch.version`."""
    return bool(torch_version.cuda or torch_version.hip)


def add_cure(ended: AttemptEnded) -> None:
    """If the error or the end of the log says that there is no GPU, say how to get one."""
    if re.search("|".join(_NO_GPU_ERRORS), f"{ended.reason}\n{ended.error}"):
        ended.reason = f"{ended.reason} (a trial with gpus=0 sees no GPU: {_CURE})"
