"""A loop over a prepared loader, with the habits that people's loops have, and kills inside it."""

import os
import signal

import psutil
import torch
from torch import nn
from torch.nn.functional import mse_loss, softplus
from torch.utils.data import DataLoader

import budwood as bw
from budwood.torch import prepare
from tests.helpers import first_time, note, notes

BATCH_SIZE = 6
BATCHES = 5
SAMPLES = BATCHES * BATCH_SIZE
X = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
PLACES = ("top", "before backward", "after backward", "end")


class Network(nn.Module):
    """Its buffer changes in each forward pass, as batch norm's do, but alike for any slice."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
        self.register_buffer("average", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.average.lerp_(self.layers[0].bias.detach().sum(), 0.1)
        return self.layers(x) + self.average


def pass_by(config, *place):
    """`config["kills"]` maps places, each an epoch, a batch and one of `PLACES`, to ranks."""
    name = "killed at {} {} {}".format(*place)
    victim = config.get("kills", {}).get("{} {} {}".format(*place))
    context = bw.context()
    if victim == "driver" and first_time(name):
        driver = psutil.Process(int(notes("driver")[0]))
        for process in driver.children(recursive=True):
            note("orphans", process.pid)
        driver.kill()
        signal.pause()
    is_a_rank = isinstance(victim, int)
    if is_a_rank and victim % context.world_size == context.world_rank and first_time(name):
        os.kill(os.getpid(), signal.SIGKILL)


def loop_with_habits(config):
    habits = config.get("habits", ())
    device = config.get("device", "cpu")
    model = Network().to(device)
    critic = nn.Linear(1, 1).double().to(device)
    uses = nn.Parameter(torch.zeros(SAMPLES, dtype=torch.float64, device=device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    critic_optimizer = torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9)
    counter = torch.optim.SGD([uses], 1.0)
    generator = torch.Generator().manual_seed(1)
    loader = DataLoader(range(SAMPLES), BATCH_SIZE, shuffle=True, generator=generator)
    if config.get("prepares", True):
        loader = prepare([model, critic, uses], loader)
    done = 0
    begun = 0
    state = {"begun": 0, "is_warm": False}
    for epoch in bw.steps(config["epochs"], model=nn.ModuleList([model, critic])):
        for count, ids in enumerate(loader, done):
            place = (epoch, count - epoch * BATCHES)
            pass_by(config, *place, "top")
            begun += 1
            if "counts in a dict" in habits:
                state["begun"] += 1
            if "sets the rate" in habits:
                optimizer.param_groups[0]["lr"] = 0.02 / (1 + count)
            was_warm = state["is_warm"]
            if "flips a flag" in habits:
                state["is_warm"] = done % 2 == 0
            if "zeroes first" in habits:
                optimizer.zero_grad()
            x = X[ids].to(device)
            output = model(x)
            loss = mse_loss(output, x.sum(1, keepdim=True)) - BATCH_SIZE * uses[ids].mean()
            pass_by(config, *place, "before backward")
            loss.backward()
            pass_by(config, *place, "after backward")
            if "has a critic" in habits:
                critic_optimizer.zero_grad()
                softplus(critic(output.detach())).mean().backward()
                critic_optimizer.step()
            if "accumulates" not in habits or count % 3 == 2:
                limit = 1 + was_warm + 1 / (begun + state["begun"])
                nn.utils.clip_grad_norm_(model.parameters(), limit)
                optimizer.step()
                if "zeroes first" not in habits:
                    optimizer.zero_grad(set_to_none="zeroes in place" not in habits)
            counter.step()
            counter.zero_grad()
            if bw.context().world_rank == 0:
                note("bodies", done)
            done += 1
            pass_by(config, *place, "end")
        bw.report(is_even=uses.round(decimals=6).unique().tolist() == [epoch + 1])
