"""A small GPT that learns Python's own source code, counted in iterations, on one or two workers.

Four lines differ from the plain PyTorch program, and each has a comment that says how.
"""

import argparse
import inspect

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import budwood.torch  # Added.

CONTEXT = 32
WIDTH = 48
BATCH = 16
ITERATIONS = 100

text = inspect.getsource(argparse).encode("ascii", errors="replace")
windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, window):
        """Return the mean loss of predicting each character from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.blocks(self.tokens(window[:, :-1]) + self.positions, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), window[:, 1:])


def train(config):
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], ITERATIONS)
    training, held_out = windows[:-100], windows[-100:]
    sampler = RandomSampler(training, replacement=True, num_samples=ITERATIONS * BATCH)
    loader = DataLoader(training, BATCH, sampler=sampler)
    batches = iter(budwood.torch.prepare(model, loader))  # Was: batches = iter(loader)
    for iteration in budwood.steps(ITERATIONS):  # Was: for iteration in range(ITERATIONS):
        optimizer.zero_grad()
        model(next(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if iteration % 20 == 19:
            with torch.no_grad():
                loss = model(held_out).item()
            print(f"iteration {iteration}: loss {loss:.4f}")
    return {"loss": loss}


config = {"lr": 0.01}
budwood.train(train, config, workers=(1, 2), path="runs/gpt")  # Was: train(config)
