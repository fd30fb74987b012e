"""Small runs that have something for every view."""

import math

import budwood as bw

HTML = '<img src=x onerror="document.title=1"><a href="//x.invalid">$x$</a></script>'
OPTIONS = {"backend": "inline", "quiet": True, "seed": 0, "ordered": True}


def search(path):
    def train(config):
        print("the log says", config[HTML])
        if config["depth"] == 4:
            raise ValueError(HTML)
        for step in bw.steps(8, state={}):
            loss = abs(math.log10(config["lr"]) + 2) + 1 / (step + 1)
            bw.report({HTML: step}, loss=loss, size=config["depth"] / loss, odd=math.nan)

    space = {
        "lr": bw.loguniform(1e-4, 1),
        "depth": bw.integer(1, 4),
        HTML: bw.choice([HTML, None, {"inner": bw.uniform(0, 1)}]),
    }
    goal = {"minimize": ["loss", "size"], "constraints": "loss < 2"}
    return bw.tune(train, space, trials=40, searcher="random", path=path, **goal, **OPTIONS)


def population(path):
    def train(config):
        state = {"x": 1.0}
        for _ in bw.steps(12, state=state):
            state["x"] *= 1 - config["rate"]
            bw.report(loss=state["x"])

    space, scheduler = {"rate": bw.uniform(0.01, 0.5)}, bw.PBT(population=4, interval=2)
    return bw.tune(train, space, minimize="loss", scheduler=scheduler, path=path, **OPTIONS)
