"""Finding the GPUs of NVIDIA and AMD, and showing a process only some of them.

No vendor's runtime is loaded here, as that would make this process unsafe to fork.

CUDA reads `CUDA_VISIBLE_DEVICES`. AMD's ROCm has two layers. `ROCR_VISIBLE_DEVICES` picks from the
installed GPUs, and `HIP_VISIBLE_DEVICES` picks from those by their new indexes. Without the second
variable, HIP reads `CUDA_VISIBLE_DEVICES` in its place.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_ROCR = "ROCR_VISIBLE_DEVICES"
VARIABLES = (_CUDA, _HIP, _ROCR)
"""The environment variables that say which GPUs a process may use."""

_NONE_FOR_HIP = "-1"
"""Some versions of HIP take an empty list for all GPUs. An invalid index hides them in each."""
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_AMD_DEVICE_FILES = Path("/dev/dri")
_NVIDIA_LINE = re.compile(r"^\s*(?:GPU|MIG) .*\(UUID: (\S+)\)", re.MULTILINE)


def visible() -> list[str]:
    """Returns the GPUs that this process may use, by the names that `show_only` takes."""
    if _uses_amd():
        return _visible_on_amd()
    if _CUDA in os.environ:
        return _names_in(os.environ[_CUDA])
    installed = _nvidia_gpus()
    if any(map(is_slice, installed)):
        return installed  # A slice has no index.
    return _indexes(len(installed))


def show_only(names: Sequence[str]) -> None:
    """Hide all other GPUs from this process. A runtime that has started takes no notice."""
    listed = ",".join(names)
    os.environ[_CUDA] = listed
    if _HIP in os.environ or _ROCR in os.environ or _AMD_NODES.exists():
        # Torch counts by HIP's variable, and ignores CUDA's, as soon as either of AMD's is set.
        os.environ[_HIP] = listed or _NONE_FOR_HIP


def shown() -> list[str]:
    """Returns the GPUs that `show_only` has left this process, or that it has taken since."""
    return _names_in(os.environ.get(_CUDA, "")) or _names_in(os.environ.get(_HIP, ""))


def numbering() -> tuple[str, ...]:
    """Returns a value that is equal for two processes of a machine if they can share GPUs by name.

    Slurm may confine each task to its own GPUs, and each task then has another GPU as its 0.
    """
    if _uses_amd():
        return (os.environ.get(_ROCR, ""), *_amd_gpus())
    return tuple(_nvidia_gpus())


def is_slice(name: str) -> bool:
    """Whether this is a MIG slice. A process can use only one slice, and NCCL can use none."""
    return name.startswith("MIG-")


def is_on_apple_silicon() -> bool:
    """Apple's GPU cannot be hidden from a process, so `visible` does not list it."""
    return sys.platform == "darwin" and os.uname().machine == "arm64"


def _uses_amd() -> bool:
    """The variables alone do not tell. Slurm sets both CUDA's and ROCR's for any kind of GPU."""
    is_installed = bool(_amd_gpus())
    is_chosen = _CUDA not in os.environ and (_HIP in os.environ or _ROCR in os.environ)
    if is_installed and is_chosen:
        return True
    # Beside a GPU of NVIDIA's, one of AMD's is most often the processor's own graphics.
    return (is_installed or is_chosen or _HIP in os.environ) and not _nvidia_gpus()


def _visible_on_amd() -> list[str]:
    picked = os.environ.get(_ROCR)
    count = len(_amd_gpus()) if picked is None else len(_names_in(picked))
    listed = os.environ.get(_HIP, os.environ.get(_CUDA))
    repeats_rocr = _HIP not in os.environ and listed == picked  # This is how Slurm sets them.
    if listed is None or repeats_rocr:
        return _indexes(count)
    names = _names_in(listed)
    if picked is None:
        return names
    return list(takewhile(lambda name: not name.isdigit() or int(name) < count, names))


def _indexes(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _names_in(listed: str) -> list[str]:
    """The runtimes ignore everything from the first invalid entry on."""
    names = [name.strip() for name in listed.split(",")]
    return list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))


def _nvidia_gpus() -> list[str]:
    """Returns the UUIDs of the GPUs within this process's reach. Slices replace their GPU."""
    import shutil

    if shutil.which("nvidia-smi") is None:
        return []
    import subprocess

    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    uuids: list[str] = []
    for uuid in _NVIDIA_LINE.findall(listing.stdout):
        if is_slice(uuid) and uuids and not is_slice(uuids[-1]):
            uuids.pop()  # The slices are listed below their GPU.
        uuids.append(uuid)
    return uuids


def _amd_gpus() -> list[str]:
    """Returns the device files of the GPUs within this process's reach.

    The kernel lists the processors too, and the GPUs that a container has not been given.
    """
    files = []
    for node in sorted(_AMD_NODES.glob("*")):
        try:
            words = (node / "properties").read_text().split()
        except OSError:  # A control group denies this process the GPU.
            continue
        properties = dict(zip(words[::2], words[1::2], strict=False))
        file = _AMD_DEVICE_FILES / f"renderD{properties.get('drm_render_minor')}"
        if properties.get("simd_count", "0") != "0" and os.access(file, os.R_OK | os.W_OK):
            files.append(file.name)
    return files
