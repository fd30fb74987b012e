"""How a program that `budwood run` has started sends messages to its trial.

Each message has a connection of its own, so that any process of the program may send one. The
answer comes once the trial has dealt with the message, so a program that is to be stopped gets no
further.

The stand-in for wandb runs this file in the program's Python, which may be old and may lack
Budwood. So this file imports only the standard library.
"""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import Any

# The names of the environment variables that the program gets.
ADDRESS = "BUDWOOD_SOCKET"
TRIAL_ID = "BUDWOOD_TRIAL_ID"
TRIAL_DIR = "BUDWOOD_TRIAL_DIR"
SEED = "BUDWOOD_TRIAL_SEED"

CONFIG_FILE = "config.json"
"""The file in the trial's folder that holds the configuration."""

# The answer to a message is one of these bytes.
YES = b"1"
NO = b"0"

_HEADER_BYTES = 8


def is_open() -> bool:
    """Returns True if this process may send messages. Among several ranks, only rank 0 may."""
    return ADDRESS in os.environ and os.environ.get("RANK", "0") == "0"


def ask(call: str, *arguments: Any) -> bool:
    """Send a message to the trial, and wait for the answer. `programs.listener` has the calls."""
    body = json.dumps([call, *arguments]).encode()
    # This is a frame as `transport.framing` defines it, which cannot be imported here.
    frame = len(body).to_bytes(_HEADER_BYTES, "big") + body
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[ADDRESS])
        connection.sendall(frame)
        answer = connection.recv(1)
    if not answer:  # The trial has ended.
        raise SystemExit
    return answer == YES


def context_fields() -> dict[str, Any]:
    """Returns the fields of `bw.context()` that the environment of a program gives."""
    if ADDRESS not in os.environ:
        return {}
    trial_id = int(os.environ[TRIAL_ID])
    return {
        "trial_id": trial_id,
        "name": f"trial-{trial_id}",
        "seed": int(os.environ[SEED]),
        "_dir": Path(os.environ[TRIAL_DIR]),
    }
