"""An endless stream of new ids under `max_memory`: the process's real growth, and the rate.

The growth is that of the peak resident memory, from before the first batch, in the process that
holds the rows. Checkpoints are written throughout. This reads /proc, and so needs Linux.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CAP = 200_000_000
DIM = 16
IDS_A_STEP = 4096
STEPS = 210
EPOCHS = 8
"""Each epoch ends with a checkpoint."""
EPOCHS_TO_FILL = 3
SPREAD = 0x9E3779B97F4A7C1
CASES = {
    "plain": "Plain Python, with torch.save",
    "job": "One worker of bw.train",
    "server": "A parameter server",
    "counted": "A parameter server, min_count=2",
}


def _resident_bytes(pid, field):
    """A process that has ended, as a worker may have by its last report, has none."""
    try:
        found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * int(found[1]) if found else 0


def train(config, end_epoch=lambda table, rate: None):
    import torch

    import budwood as bw
    from budwood.torch import Embedding, backward

    table = Embedding(DIM, min_count=config["min_count"], max_memory=CAP)
    optimizer = torch.optim.SGD(table.parameters(), 0.01)
    # Under a min_count, a quarter of a batch's ids come once more, and so get a row.
    new_ids_a_step = IDS_A_STEP if config["min_count"] == 1 else IDS_A_STEP * 3 // 4
    for epoch in bw.steps(EPOCHS, table=table, optimizer=optimizer):

        def loss(steps, epoch=epoch):
            first = (epoch * STEPS + int(steps[0])) * new_ids_a_step
            return table((first + np.arange(IDS_A_STEP)) * SPREAD).sum()

        began = time.perf_counter()
        for batch in bw.batches(np.arange(STEPS), batch_size=1, shuffle=False):
            backward(table, loss, batch)
            optimizer.step()
        end_epoch(table, STEPS * IDS_A_STEP / (time.perf_counter() - began))


def _in_plain_python(folder):
    """Return the growth in bytes, and the ids a second of each epoch."""
    import torch

    rates = []

    def end_epoch(table, rate):
        rates.append(rate)
        torch.save(table.state_dict(), Path(folder, "table.pt"))

    at_start = _resident_bytes("self", "VmRSS")
    train({"min_count": 1}, end_epoch)
    return _resident_bytes("self", "VmHWM") - at_start, rates


def _in_a_job(folder, case):
    import budwood as bw

    class PeakMemory(bw.Callback):
        def __init__(self):
            self.bytes_at_start = {}
            self.growth = 0

        def on_worker_start(self, worker):
            self.bytes_at_start[worker.pid] = _resident_bytes(worker.pid, "VmRSS")

        def on_report(self, trial, metrics):
            for pid, at_start in self.bytes_at_start.items():
                self.growth = max(self.growth, _resident_bytes(pid, "VmHWM") - at_start)

    peak = PeakMemory()
    options = {} if case == "job" else {"strategy": bw.ParameterServer(save_every=STEPS)}
    job = bw.train(
        train,
        {"min_count": 2 if case == "counted" else 1},
        args={"end_epoch": lambda table, rate: bw.report(rate=rate)},
        checkpoint_every=1,
        callbacks=[peak],
        path=Path(folder, "run"),
        quiet=True,
        **options,
    ).best
    return peak.growth, [report["rate"] for report in job.history]


def measure(case):
    import torch

    # torch imports most of itself for its first optimizer, which is no growth of the table.
    torch.optim.SGD([torch.zeros(1)], 1).step()
    with tempfile.TemporaryDirectory() as folder:
        growth, rates = _in_plain_python(folder) if case == "plain" else _in_a_job(folder, case)
    speeds = f"{rates[EPOCHS_TO_FILL]:18,.0f}{rates[-1]:18,.0f}"
    print(f"  {CASES[case]:34}{growth / CAP:10.2f}{speeds}", flush=True)


def main():
    print(f"\n{EPOCHS * STEPS * IDS_A_STEP:,} ids under a cap of {CAP // 10**6} MB")
    print(f"  {'':34}{'growth/cap':>10}{'ids/s, once full':>18}{'at the end':>18}", flush=True)
    for case in CASES:  # Each gets a new process, whose peak is its own.
        subprocess.run([sys.executable, "-m", __spec__.name, case], check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
