"""Separate hosts on one machine, and the faults of the network between them.

No namespace has a name. Each lasts only as long as a process that reads a pipe from this one, so
nothing is left behind even if this process is killed. No host has a default route.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

_SUBNET = "10.213.0"
_HOST_NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid"]
_MOUNT_A_HOSTS_FILES = """
set -e
mount --bind "$0/hosts" /etc/hosts
mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
"""
_SET_UP_A_HOST = f"""
{_MOUNT_A_HOSTS_FILES}
echo "$1" >/proc/sys/kernel/hostname
ip link set lo up
echo ready
read _
"""
_EMPTY_FIREWALL = """
add table bridge faults
add chain bridge faults forward { type filter hook forward priority 0; }
flush chain bridge faults forward
"""


def why_unavailable():
    """Returns the reason why this machine cannot make such hosts, or None if it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    for program in ("ip", "nft", "unshare", "nsenter"):
        if shutil.which(program) is None:
            return f"the program {program} is not installed"
    rehearsal = "ip link add switch type bridge && ip link add type veth && nft -f -"
    result = subprocess.run(
        ["unshare", *_HOST_NAMESPACES, "--fork", "--mount-proc", "sh", "-c", rehearsal],
        input=_EMPTY_FIREWALL,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        return f"network namespaces cannot be set up here: {result.stderr.strip()}"
    return None


class Network:
    """Hosts that are joined by a switch, which can drop their packets without telling them.

    Each host has its own name, address, processes and shared memory. All share the file system.
    """

    def __init__(self, names):
        self.addresses = {name: f"{_SUBNET}.{n}" for n, name in enumerate(names, start=1)}
        self.folder = Path(tempfile.mkdtemp(prefix="net"))
        self._holders = []
        self._first_processes = {}
        try:
            self._write_name_files()
            self._switch = self._hold(["--net", "sh", "-c", "echo ready; read _"]).pid
            self._on_the_switch("ip", "link", "add", "switch", "up", "type", "bridge")
            for name in names:
                self._add_host(name)
            self.repair()
        except BaseException:
            self.close()
            raise

    def _write_name_files(self):
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")

    def _hold(self, arguments):
        holder = subprocess.Popen(
            ["unshare", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._holders.append(holder)
        assert holder.stdout.readline() == "ready\n", "a namespace could not be set up"
        return holder

    def _add_host(self, name):
        script = ["sh", "-c", _SET_UP_A_HOST, self.folder, name]
        holder = self._hold([*_HOST_NAMESPACES, "--fork", "--mount-proc", *script])
        (first_process,) = psutil.Process(holder.pid).children()
        self._first_processes[name] = first_process.pid
        cable = f"{name} up master switch type veth peer name eth0 netns {first_process.pid}"
        self._on_the_switch("ip", "link", "add", *cable.split())
        plug_in = f"ip address add {self.addresses[name]}/24 dev eth0 && ip link set eth0 up"
        subprocess.run([*self.prefix(name), "sh", "-c", plug_in], check=True)

    def _on_the_switch(self, *command, text=None):
        entering = ["nsenter", "--net", "--target", str(self._switch)]
        subprocess.run([*entering, *command], input=text, text=True, check=True)

    def prefix(self, host):
        """Returns the words that make a command run on the host, in the current folder."""
        target = str(self._first_processes[host])
        return ["nsenter", *_HOST_NAMESPACES, "--target", target, f"--wdns={os.getcwd()}"]

    def launcher_prefix(self, host):
        """Like `prefix`, but the command sees all processes, so it can enter the other hosts."""
        entering = ["nsenter", "--net", "--uts", "--target", str(self._first_processes[host])]
        script = f'{_MOUNT_A_HOSTS_FILES}\nexec "$@"'
        return [*entering, "unshare", "--mount", "sh", "-c", script, self.folder]

    def unplug(self, host):
        """Takes the host's link down. Its neighbours soon find that there is no route to it."""
        self._on_the_switch("ip", "link", "set", host, "down")

    def separate(self, host, *others):
        """Drops all packets between the host and the others, or else between it and all hosts."""
        rules = []
        for other in others or self.addresses:
            for source, sink in ((host, other), (other, host)):
                rules.append(
                    f"add rule bridge faults forward ip saddr {self.addresses[source]} "
                    f"ip daddr {self.addresses[sink]} drop"
                )
        self._on_the_switch("nft", "-f", "-", text="\n".join(rules))

    def repair(self):
        self._on_the_switch("nft", "-f", "-", text=_EMPTY_FIREWALL)
        for host in self.addresses:
            self._on_the_switch("ip", "link", "set", host, "up")

    def processes(self, host):
        """Returns the living processes of the host."""
        namespace = os.readlink(f"/proc/{self._first_processes[host]}/ns/net")
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_there = os.readlink(f"/proc/{process.pid}/ns/net") == namespace
                if is_there and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def close(self):
        """When the first process of a host ends, the kernel kills all its other processes."""
        for holder in self._holders:
            holder.stdin.close()
        for holder in self._holders:
            holder.wait()
            holder.stdout.close()
        shutil.rmtree(self.folder, ignore_errors=True)
