import gc

from tests.helpers import note, notes


def test_a_run_starts_without_counting_the_frozen_objects(train, monkeypatch):
    """With torch, a count takes a tenth of a second, for which the first trial would wait."""
    train(lambda config: 1, backend="inline")  # The first use of a name of Budwood's may count.
    monkeypatch.setattr(gc, "get_freeze_count", lambda: note("counts", "one"))
    assert train(lambda config: 1).status == "completed"
    assert notes("counts") == []


def test_objects_that_the_user_has_frozen_stay_frozen(scripts):
    source = """
    import gc
    frozen = []
    gc.freeze()
    bw.uniform, bw.tune
    print(any(each is frozen for each in gc.get_objects()))
    """
    assert scripts.run(source) == "False\n"
