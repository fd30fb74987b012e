"""A convolutional network for scikit-learn's digits, trained on one or two workers.

Four lines differ from the plain PyTorch program, and each has a comment that says how.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import budwood.torch  # Added.

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)


def train(config):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(512, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64, shuffle=True)
    loader = budwood.torch.prepare(model, loader)  # Added.
    for epoch in budwood.steps(8):  # Was: for epoch in range(8):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            accuracy = (model(images[1400:]).argmax(1) == labels[1400:]).double().mean().item()
        print(f"epoch {epoch}: accuracy {accuracy:.4f}")
    return {"accuracy": accuracy}


config = {"lr": 0.01}
budwood.train(train, config, workers=(1, 2), path="runs/images")  # Was: train(config)
