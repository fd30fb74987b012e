"""The line from a program that `budwood run` has started, back to its trial.

A message is one connection, so that any process of the program may send it. The answer comes once
the trial has dealt with it: a program that is to be stopped gets no further.

The stand-in for wandb runs this file in the program's Python, so it may import nothing of ours.
"""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import Any

ADDRESS, TRIAL_ID, TRIAL_DIR, SEED = (
    f"BUDWOOD_{name}" for name in ("SOCKET", "TRIAL_ID", "TRIAL_DIR", "TRIAL_SEED")
)
CONFIG_FILE = "config.json"
YES, NO = b"1", b"0"


def is_open() -> bool:
    """Of a program with several ranks, only the first speaks."""
    return ADDRESS in os.environ and os.environ.get("RANK", "0") == "0"


def ask(call: str, *arguments: Any) -> bool:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(os.environ[ADDRESS])
        line.sendall(json.dumps([call, *arguments]).encode())
        line.shutdown(socket.SHUT_WR)
        if not (answer := line.recv(1)):
            raise SystemExit  # Its trial has ended.
    return answer == YES


def facts() -> dict[str, Any]:
    """For `bw.context()`."""
    if ADDRESS not in os.environ:
        return {}
    number, folder = int(os.environ[TRIAL_ID]), Path(os.environ[TRIAL_DIR])
    seed = int(os.environ[SEED])
    return {"trial_id": number, "name": f"trial-{number}", "seed": seed, "_dir": folder}
