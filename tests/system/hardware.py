"""Stand-ins for what the drivers of NVIDIA and AMD show of a machine's GPUs."""

import os
from pathlib import Path

from budwood.system import gpus

TWO_WHOLE = "GPU 0: NVIDIA L4 (UUID: GPU-a)\nGPU 1: NVIDIA L4 (UUID: GPU-b)"
TWO_SLICES = (
    "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a)\n"
    "  MIG 3g.20gb     Device  0: (UUID: MIG-x)\n"
    "  MIG 3g.20gb     Device  1: (UUID: MIG-y)"
)


def nvidia(listing):
    """Write an nvidia-smi, and return a PATH that has it. `listing` may hold shell variables."""
    tool = Path("bin/nvidia-smi").absolute()
    tool.parent.mkdir(exist_ok=True)
    tool.write_text(f'#!/bin/sh\necho "{listing}"\n')
    tool.chmod(0o755)
    return f"{tool.parent}:{os.environ['PATH']}"


def amd(monkeypatch, count):
    """The kernel lists a processor first, and last a GPU whose device file this container lacks."""
    for number in range(count + 2):
        node = Path(f"nodes/{number}")
        node.mkdir(parents=True)
        simd_count = 304 if number else 0
        (node / "properties").write_text(f"simd_count {simd_count}\ndrm_render_minor {number}\n")
        if number <= count:
            Path(f"renderD{number}").touch()
    monkeypatch.setattr(gpus, "_AMD_NODES", Path("nodes").absolute())
    monkeypatch.setattr(gpus, "_AMD_DEVICE_FILES", Path.cwd())
