import math
from statistics import median

import pytest

import budwood as bw
from budwood.search import parzen
from budwood.search.config_matrix import ConfigMatrix

SPACE = {name: bw.uniform(-5, 5) for name in "abc"}


def bowl(config):
    return sum((config[name] - 1) ** 2 for name in "abc")


def bowl_as_code(config):
    return bowl({name: bw.suggest(name, bw.uniform(-5, 5)) for name in "abc"})


@pytest.mark.parametrize(("fn", "space"), [(bowl, SPACE), (bowl_as_code, None)])
def test_tpe_beats_random_search(tune, fn, space):
    def typical(searcher):
        options = {"trials": 80, "searcher": searcher, "backend": "inline"}
        return median(tune(fn, space, seed=seed, **options).best.score for seed in range(5))

    assert typical("tpe") < typical("random") / 4


def test_tpe_finds_the_right_branch_and_tunes_inside_it(tune):
    branches = [{"kind": kind, "rate": bw.loguniform(1e-6, 1)} for kind in "abc"]

    def fn(config):
        return abs(math.log10(config["o"]["rate"]) + 2) + 3 * (config["o"]["kind"] != "b")

    run = tune(fn, {"o": bw.choice(branches)}, trials=80, backend="inline")
    assert run.best.score < 0.05
    assert sum(trial.config["o"]["kind"] == "b" for trial in run.trials[40:]) > 22


def test_tpe_learns_to_avoid_failures(tune):
    def fn(config):
        assert config["a"] < 0
        return abs(config["b"])

    run = tune(fn, SPACE, trials=120, backend="inline")
    assert sum(trial.status == "failed" for trial in run.trials[40:]) < 16


def test_running_trials_count_against_their_neighbourhood(tune, monkeypatch):
    seen, propose = [], parzen.propose

    def spy(matrix, good, bad, *rest):
        seen.append(len(matrix) - 1 in bad)
        return propose(matrix, good, bad, *rest)

    monkeypatch.setattr(parzen, "propose", spy)
    tune(bowl, SPACE, trials=30, parallel=2, ordered=True, searcher="tpe")
    assert len(seen) > 10
    assert all(seen)


def test_the_work_for_a_suggestion_does_not_grow_with_the_run(tune, monkeypatch):
    """Work is counted in kernels evaluated and rows encoded. The benchmarks have the seconds."""
    work, propose, append = {}, parzen.propose, ConfigMatrix.append
    early = range(950, 1050)
    late = range(4900, 5000)

    def count_kernels(matrix, good, bad, *rest):
        work[len(matrix)] = work.get(len(matrix), 0) + len(good) + len(bad)
        if len(matrix) in early or len(matrix) in late:
            return propose(matrix, good, bad, *rest)
        return iter([{}])  # The other trials only fill the history, so they are drawn at random.

    def count_rows(self, positions):
        append(self, positions)
        work[len(self)] = work.get(len(self), 0) + 1

    monkeypatch.setattr(parzen, "propose", count_kernels)
    monkeypatch.setattr(ConfigMatrix, "append", count_rows)
    run = tune(bowl, SPACE, trials=5000, searcher="tpe")
    assert len(run.trials) == 5000
    assert sum(work[n] for n in late) < 1.3 * sum(work[n] for n in early)
