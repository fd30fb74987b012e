"""Finding out what this process may use of its host's network: addresses and ports.

The slow imports are inside the functions, because most runs never call those functions.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from budwood.system import gpus

INTERFACE = "GLOO_SOCKET_IFNAME"
"""The environment variable that names the network interface for traffic between hosts."""
LOOPBACK = "127.0.0.1"


def free_port() -> int:
    """Returns a TCP port on which nothing listens at the moment."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        _, port = probe.getsockname()
    return int(port)


def interfaces_by_address() -> dict[str, str]:
    """Returns the name of the working network interface for each IPv4 address of this host."""
    import psutil

    working = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    interfaces = {}
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.family == socket.AF_INET and name in working:
                interfaces[address.address] = name
    return interfaces


def own_address() -> str:
    """Returns the address by which other hosts reach this host."""
    interfaces = interfaces_by_address()
    chosen_interface = os.environ.get(INTERFACE, "").split(",")[0]
    if chosen_interface:
        for address, name in interfaces.items():
            if name == chosen_interface:
                return address
        raise ValueError(
            f"{INTERFACE}={chosen_interface}, but no such interface has an IPv4 address here"
        )
    external = [address for address in interfaces if not address.startswith("127.")]
    if len(external) > 1:
        with suppress(OSError):
            address_of_host_name = socket.gethostbyname(socket.gethostname())
            if address_of_host_name in external:
                return address_of_host_name
    return external[0] if external else LOOPBACK


def variables_set_by_program() -> dict[bytes, bytes]:
    """Returns the environment variables that this program has set or changed since it started.

    These are passed on to other hosts. The remaining variables belong to this host alone.
    """
    import psutil

    at_start = psutil.Process().environ()
    if "PATH" not in at_start:  # A library has overwritten the kernel's copy of the environment.
        return {}
    return {
        os.fsencode(name): os.fsencode(value)
        for name, value in os.environ.items()
        if at_start.get(name) != value and not name.startswith(("RAY_", *gpus.VARIABLES))
    }
