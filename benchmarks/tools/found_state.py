"""The cases of `benchmarks.found_state`. Each loop names only its model."""

import sys
import time

import budwood as bw
from benchmarks import work


def tune(fn, space=None, **options):
    defaults = {"minimize": "loss", "searcher": "random", "scheduler": None, "parallel": 2}
    space = space or {"x": bw.uniform(0, 1)}
    bw.tune(fn, space, path=f"{work.FOLDER}/run", quiet=True, **defaults | options)


def fashion(find_state):
    import torch
    from torch import nn

    def train(config, data):
        (images, labels), (valid_images, valid_labels) = data
        setting = config["setting"]
        torch.set_num_threads(1)
        model = work.fashion_model()
        optimizer = torch.optim.SGD(model.parameters(), setting["lr"], setting["momentum"])
        for _ in bw.steps(1, model=model):
            began = time.monotonic()
            for batch in torch.randperm(len(labels)).split(256):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                bw.report(loss=(model(valid_images).argmax(1) != valid_labels).double().mean())
            with open(f"{work.FOLDER}/training", "a") as file:
                print(time.monotonic() - began, file=file)

    space = {"setting": bw.grid(work.FASHION)}
    tune(train, space, args={"data": work.fashion_data()}, find_state=find_state)


def reports(find_state):
    def train(config):
        count = 0
        for _ in bw.steps(work.REPORTS, state={}):
            count += 1
            bw.report(loss=work.stamp(), count=count)

    tune(train, trials=work.REPORTING_TRIALS, scheduler="asha", find_state=find_state)


def data(find_state):
    import numpy as np

    def train(config):
        rows = np.ones((250_000, 1000))
        weights = np.zeros(1000)
        for step in bw.steps(10, weights=weights):
            weights += rows.mean(axis=0)
            bw.report(loss=-step)

    tune(train, trials=1, find_state=find_state)


if __name__ == "__main__":
    globals()[sys.argv[1]](find_state=sys.argv[2] == "finding")
