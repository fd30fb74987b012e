"""One loop on a GPU, plain and under `prepare`. The two take turns, and the data is random."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import work
from benchmarks.tools.training import UPDATES, UPDATES_IN_A_TURN, Rows, start_logging

BATCH = 128
BATCHES_IN_AN_EPOCH = 100


def perceptron():
    """This network is so small that the GPU always waits for Python."""
    return work.fashion_model(), (784,)


def convolutional():
    layers = [nn.Conv2d(3, 128, 3, padding=1)]
    for _ in range(8):
        layers += [nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*layers, *head), (3, 32, 32)


def transformer():
    block = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    encoder = nn.TransformerEncoder(block, 6)
    return nn.Sequential(nn.Linear(8, 512), encoder, nn.Flatten(), nn.Linear(65536, 10)), (128, 8)


def train(config):
    """With `config["prepares"]`, this has the two lines that Budwood asks for."""
    torch.manual_seed(0)
    model, shape = globals()[config["network"]]()
    model.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    samples = BATCH * BATCHES_IN_AN_EPOCH
    data = Rows(torch.randn(samples, *shape), torch.randint(10, (samples,)))
    loader = DataLoader(data, BATCH, shuffle=True, collate_fn=tuple, pin_memory=True)
    after_update = start_logging(lambda: True)
    epochs = range(UPDATES // BATCHES_IN_AN_EPOCH)
    if config["prepares"]:
        import budwood as bw
        from budwood.torch import prepare

        loader = prepare(model, loader)
        epochs = bw.steps(len(epochs), model=model)
    update = 0
    for _ in epochs:
        for inputs, labels in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                outputs = model(inputs.cuda(non_blocking=True))
                loss = nn.functional.cross_entropy(outputs, labels.cuda(non_blocking=True))
            loss.backward()
            optimizer.step()
            if update % UPDATES_IN_A_TURN == 0:
                torch.cuda.synchronize()  # A turn is over only when the GPU has done its work.
            after_update(update)
            update += 1


def plain(network):
    train({"network": network, "prepares": False})


def prepared(network):
    import budwood as bw

    config = {"network": network, "prepares": True}
    bw.train(train, config, gpus=1, path=f"{work.FOLDER}/run", quiet=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
