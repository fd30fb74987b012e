"""The loop of `training.py` under torchft: a lighthouse, and two replicas that are restarted."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import timedelta
from http.server import ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlsplit

import torch
from torch import nn

from benchmarks import work
from benchmarks.tools.training import (
    BATCH,
    UPDATES,
    UPDATES_IN_AN_EPOCH,
    make_model_and_optimizer,
    start_logging,
    use_batch_scheduling,
)

# The telemetry of torchft 0.2 is off by default, but it imports a class that OpenTelemetry has
# since removed. This stands in for that module, and so also keeps the telemetry off.
sys.modules["torchft.otel"] = SimpleNamespace(setup_logger=lambda name: None)
os.environ["RUST_LOG"] = "warn"  # The servers would otherwise write a dozen lines at each update.

import torchft  # noqa: E402
from torchft.checkpointing import HTTPTransport, http_transport  # noqa: E402
from torchft.coordination import LighthouseServer, ManagerServer  # noqa: E402

REPLICAS = 2
LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(seconds=10)
# A survivor goes on only once the dead replica's heartbeat has timed out, by default after 5 s.
HEARTBEAT_MS = 20
HEARTBEAT_TIMEOUT_MS = 100
JOIN_TIMEOUT_MS = 100
QUORUM_TICK_MS = 10


class LoopbackTransport(HTTPTransport):
    """The usual server of checkpoints, which by itself listens on every interface."""

    def __init__(self):
        def make_server(address, handler):
            return ThreadingHTTPServer((LOOPBACK, 0), handler)

        with patch.object(http_transport, "_IPv6HTTPServer", make_server):
            super().__init__(TIMEOUT, num_chunks=0)

    def address(self):
        return f"http://{LOOPBACK}:{self._server.server_port}/checkpoint/"


def start_store():
    """A store that opens its own socket listens on every interface, whatever host it is given."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def start_manager(number, lighthouse, store, model, optimizer):
    def state_dict():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def load_state_dict(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def make_server(**options):  # The manager has no argument for the address that it binds.
        return ManagerServer(**options | {"bind": f"{LOOPBACK}:0"})

    with patch.object(torchft.manager, "ManagerServer", make_server):
        return torchft.Manager(
            torchft.ProcessGroupGloo(TIMEOUT),
            load_state_dict,
            state_dict,
            min_replica_size=1,
            timeout=TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=LOOPBACK,
            store_port=store.port,
            lighthouse_addr=lighthouse,
            replica_id=f"replica_{number}",
            hostname=LOOPBACK,
            heartbeat_interval=timedelta(milliseconds=HEARTBEAT_MS),
            checkpoint_transport=LoopbackTransport(),
            init_sync=False,
        )


def gradients_in_one_buffer(model):
    """Return a tensor of which all the gradients are views, so that one all-reduce shares them.

    On gloo, the DDP wrapper of torchft 0.2 fails an assertion if a peer dies during an all-reduce.
    """
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    buffer = torch.zeros(sum(sizes))
    for parameter, part in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return buffer


def wait_for_the_first_replicas(number):
    """No replica begins alone. One that is restarted does not wait, as the files are there."""
    Path(work.FOLDER, f"ready-{number}").touch()
    while len(list(Path(work.FOLDER).glob("ready-*"))) < REPLICAS:
        time.sleep(0.001)


def replica(number, lighthouse, *variants):
    """Train on a fixed half of each batch, as with torchft's own sampler.

    While the other replica is down, its halves are dropped. The variant "whole" waits for each
    quorum before the forward pass, and splits the whole batch among the replicas that are up.
    """
    if "tuned" in variants:
        use_batch_scheduling()
    splits_whole_batch = "whole" in variants
    images, labels = work.fashion_data()[0]
    model, plain_optimizer = make_model_and_optimizer()
    store = start_store()
    manager = start_manager(number, lighthouse, store, model, plain_optimizer)
    gradients = gradients_in_one_buffer(model)
    optimizer = torchft.Optimizer(manager, plain_optimizer)
    after_update = start_logging(lambda: manager.participating_rank() == 0)
    wait_for_the_first_replicas(number)

    while manager.current_step() < UPDATES:
        optimizer.zero_grad(set_to_none=False)
        share, shares = int(number), REPLICAS
        if splits_whole_batch:
            # A replica that is catching up has no rank, and torchft zeroes its gradient.
            share, shares = manager.participating_rank() or 0, manager.num_participants()
        step = manager.current_step()
        epoch, index = divmod(step, UPDATES_IN_AN_EPOCH)
        ids = work.order_of_epoch(epoch, len(labels))[index * BATCH : (index + 1) * BATCH]
        ids = ids.chunk(shares)[share]
        logits = model(images.index_select(0, ids))
        nn.functional.cross_entropy(logits, labels.index_select(0, ids)).backward()
        manager.allreduce(gradients).wait()
        optimizer.step()
        has_committed = manager.current_step() > step
        if has_committed and manager.is_participating():
            after_update(step, samples=len(ids) * manager.num_participants())
    manager.shutdown()


def keep_running(*arguments):
    """Start a replica again whenever it is killed, and return the code with which it ends."""
    command = [sys.executable, "-m", __spec__.name, "replica", *arguments]
    while (code := subprocess.call(command)) == -signal.SIGKILL:
        pass
    return code


def supervisor(*variants):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    lighthouse = LighthouseServer(
        f"{LOOPBACK}:0",
        min_replicas=1,
        join_timeout_ms=JOIN_TIMEOUT_MS,
        quorum_tick_ms=QUORUM_TICK_MS,
        heartbeat_timeout_ms=HEARTBEAT_TIMEOUT_MS,
    )
    address = f"http://{LOOPBACK}:{urlsplit(lighthouse.address()).port}"
    threads = ThreadPoolExecutor(REPLICAS)
    codes = [threads.submit(keep_running, str(n), address, *variants) for n in range(REPLICAS)]
    for code in as_completed(codes):
        if code.result() != 0:
            os._exit(1)  # A usual exit would wait for the other replica.
    lighthouse.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
