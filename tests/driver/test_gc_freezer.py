import gc

import pytest

import budwood as bw
from budwood.driver import loop


@pytest.mark.slow_except("local-1100-True")
@pytest.mark.parametrize(
    ("backend", "trials", "freezes"),
    [("local", 1100, True), ("local", 100, False), ("inline", 1100, False)],
)
def test_a_large_run_is_hidden_from_the_collector_while_it_lasts(
    monkeypatch, backend, trials, freezes
):
    class Watch(bw.Callback):
        def on_trial_finish(self, trial):
            if trial.id == trials - 1:
                seen.append(any(item is older for item in gc.get_objects()))

    monkeypatch.setattr(loop, "_NOTE_TIME_EVERY", 0)
    older, seen = [], []
    options = {"searcher": "random", "backend": backend, "callbacks": [Watch()], "trials": trials}
    bw.tune(lambda config: 0, {"x": bw.uniform(0, 1)}, minimize="loss", **options)
    assert seen == [not freezes]
    assert any(item is older for item in gc.get_objects())
