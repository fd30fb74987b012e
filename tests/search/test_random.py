"""Random search, and the fallback on it."""

import budwood as bw
from budwood.space.tree import Space


def test_it_stops_drawing_once_the_space_is_used_up(tune, monkeypatch):
    draws = []
    sample = Space.sample

    def spy(self, *arguments):
        draws.append(sample(self, *arguments))
        return draws[-1]

    monkeypatch.setattr(Space, "sample", spy)
    run = tune(lambda c: c["a"], {"a": bw.grid([1, 2, 3])}, searcher="random", backend="inline")
    assert [trial.config for trial in run.trials] == draws == [{"a": 1}, {"a": 2}, {"a": 3}]
