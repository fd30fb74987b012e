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


MANY_METRICS = [f"m{number}" for number in range(14)]


def awkward(path):
    """Trial 0 wins and has many metrics, 1 diverges late, 2 is never finite, and the rest fail."""

    def train(config):
        x = config["x"]
        state = {"steps": 0}
        for step in bw.steps(210 if x == 0 else 3, model=state):
            state["steps"] += 1
            metrics = {"loss": x + 1 / (step + 1)}
            if x == 0:
                metrics |= dict.fromkeys(MANY_METRICS, step)
            if x == 0 and step == 100:
                metrics["rare"] = 0.5
            if x == 1:
                metrics["norm"] = math.inf
            if (x == 1 and step == 2) or x == 2:
                metrics["loss"] = math.nan
            bw.report(metrics)
        if x == 0:
            print("\r".join(["€" * 70] * 1000))  # This is too long in bytes, but not in characters.
            bw.note(remark=HTML)
            for number in range(101):
                (bw.context().dir / f"{number:03}.txt").touch()

    def train_or_fail(config):
        if config["x"] >= 3:
            raise ValueError(f"no luck with {config['x']}")
        train(config)

    space = {"x": bw.grid(range(60)), "seed": 2**60 + 1, "decay": None}
    first = [{"x": x} for x in range(60)]  # So each trial's id is its x.
    options = {"first": first, "scheduler": None, "max_failures": None, **OPTIONS}
    return bw.tune(train_or_fail, space, minimize="loss", path=path, **options)


def folds(path):
    """Each trial has three folds. Trial 1 wins, 2 has a NaN, 3 leaves early, and 4 fails."""

    def train(config):
        if config["c"] == 100:
            raise ValueError("too large")
        bw.note(remark=HTML)
        for fold in bw.steps(3):
            accuracy = 0.9 - abs(math.log10(config["c"]) + 1) / 10 + fold**2 / 100
            bw.report({HTML: fold}, accuracy=math.nan if config["c"] == 1 else accuracy)
            if config["c"] == 10 and fold == 1:
                break

    first = [
        {"c": c, "depth": depth, HTML: text}
        for c, depth, text in zip(
            [0.01, 0.1, 1, 10, 100], [10, 2, None, 2, 2], [HTML, "a", "a", "a", "a"], strict=True
        )
    ]
    space = {
        "c": bw.loguniform(0.01, 100),
        "depth": bw.choice([2, 10, None]),
        HTML: bw.choice([HTML, "a"]),
    }
    options = {"score": "mean", "scheduler": None, "searcher": "random", "trials": 5, **OPTIONS}
    return bw.tune(train, space, maximize="accuracy", first=first, path=path, **options)


def job(path, rate):
    """A job of six steps that fails once, and whose last loss is NaN."""
    failures = []

    def train(config):
        state = {"loss": 1.0}
        for step in bw.steps(6, state=state):
            if step == 3 and not failures:
                failures.append(step)
                raise ValueError(HTML)
            state["loss"] *= config["rate"]
            bw.report({HTML: step}, loss=math.nan if step == 5 else state["loss"], phase="warm")

    options = {"backend": "inline", "quiet": True, "retries": 1, "checkpoint_every": 0}
    bw.train(train, {"rate": rate}, path=path, **options)
    return bw.load(path)
