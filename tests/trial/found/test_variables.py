"""What a loop changes is saved and restored, and what it leaves alone is not."""

import io
import logging
import queue
import random
import threading
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tqdm import tqdm

import budwood as bw
from tests.helpers import column

counter = 0
SHARED_RESULTS = []


def size_of(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.path.rglob("*"))


def test_rebound_variables_come_back_and_are_there_after_the_loop(continued):
    def fn(config):
        best, bad_epochs = 9.0, 0
        for epoch in bw.steps(8, state={}):
            loss = [0.5, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8][epoch]
            if loss < best:
                best, best_epoch, bad_epochs = loss, epoch, 0
            else:
                bad_epochs += 1
            bw.report(loss=loss)
            if bad_epochs == 2:
                break
        return {"best": best, "best_epoch": best_epoch}

    last = continued(fn).history[-1]
    assert (last["step"], last["best"], last["best_epoch"]) == (4, 0.2, 1)


def test_the_frames_above_the_loop_their_cells_and_globals_come_back(continued):
    def run_loop(add):
        global counter
        for step in bw.steps(4, state={}):
            counter += 1
            bw.report(total=add(step), counter=counter)

    def fn(config):
        global counter
        counter = 10
        total = 0

        def add(number):
            nonlocal total
            total += number
            return total

        run_loop(add)
        return {"in_the_caller": total}

    job = continued(fn)
    assert column(job, "counter") == [11, 12, 13, 14]
    assert job.history[-1]["in_the_caller"] == 6


def test_a_closure_that_the_loop_has_made_goes_on_seeing_the_live_variable(continued):
    def fn(config):
        scale = 1
        scaled = abs
        for step in bw.steps(4, state={}):
            if step == 0:
                scaled = lambda number: number * scale  # noqa: B023, E731
            scale += 1
            bw.report(value=scaled(10))

    assert column(continued(fn), "value") == [20, 30, 40, 50]


def test_variables_that_are_bound_between_the_call_and_the_loop_come_back(continued):
    def fn(config):
        bar = tqdm(bw.steps(4, state={}), file=io.StringIO())
        seen = []
        total = 0
        for step in bar:
            seen.append(step)
            total += step
            bar.set_description(str(total))
            bw.report(seen=len(seen), total=total)

    # tqdm starts a thread, which must not stay in this process.
    assert column(continued(fn, backend="local"), "total") == [0, 1, 3, 6]


def test_a_name_follows_its_variable(continued):
    def fn(config):
        weights = np.ones(2)
        initial = weights
        for _ in bw.steps(3, weights=weights):
            weights = weights * 2
            bw.report(loss=-weights[0], initial=initial[0])

    job = continued(fn, minimize="loss")
    assert job.checkpoint.load().keys() == {"weights"}
    assert job.checkpoint.load()["weights"].tolist() == [8, 8]


def test_iterators_tables_and_files_that_are_read_go_on_where_they_were(continued):
    Path("lines").write_text("a\nb\nc\nd\n")

    def fn(config):
        numbers = iter(range(5, 99))
        held = {"pair": (iter([4, 3, 2, 1]), numbers)}
        table = pd.DataFrame({"x": [0.0, 0.0]})
        with open("lines") as file:
            for _ in bw.steps(4, state={}):
                table.loc[1, "x"] += next(numbers) + next(held["pair"][1])
                bw.report(x=table.x.sum(), left=next(held["pair"][0]), line=file.readline().strip())

    assert column(continued(fn), "line") == list("abcd")


@pytest.mark.parametrize("place", ["made by the call", "args"])
def test_unchanged_data_is_not_saved_nor_are_views_of_it(continued, place):
    def fn(config, data=None):
        data = np.arange(1e6) if data is None else data
        batch = data[:10]
        for step in bw.steps(3, state={}):
            bw.report(loss=-batch.sum())
            batch = data[step * 100_000 :]
            shuffled = np.random.permutation(data)
            bw.report(first=shuffled[0])

    args = {"data": np.arange(1e6)} if place == "args" else {}
    job = continued(fn, args=args, minimize="loss")
    assert size_of(job.checkpoint) < 100_000


def test_a_change_to_one_row_of_a_large_buffer_is_found(continued):
    def fn(config):
        buffer = np.zeros((100_000, 4))
        for step in bw.steps(3, state={}):
            buffer[31_337 + step] = 1
            bw.report(total=buffer.sum())

    assert column(continued(fn), "total") == [4, 8, 12]


def test_what_was_there_before_the_call_is_never_rolled_back(paused):
    SHARED_RESULTS.clear()
    captured = {"calls": 0}

    def fn(config, given):
        results = SHARED_RESULTS
        captured["calls"] += 1
        for step in bw.steps(3, state={}):
            results.append(step)
            given.append(captured["calls"])

    given = []
    paused(fn, args={"given": given})
    assert (SHARED_RESULTS, given) == ([0, 1, 2], [1, 2, 3])


def test_a_list_that_the_call_puts_into_a_shared_one_is_still_its_own(continued):
    histories = []

    def fn(config):
        history = []
        histories.append(history)
        for step in bw.steps(3, state={}):
            history.append(step)
            bw.report(length=len(history))

    assert column(continued(fn), "length") == [1, 2, 3]


def test_outputs_are_left_alone_and_the_log_lists_the_rest(continued, capsys):
    def fn(config):
        logger = logging.getLogger("training")
        total = 0
        with open(bw.context().dir / "out.txt", "a") as out:
            for step in bw.steps(3, state={}):
                total += random.random()
                logger.debug("step")
                print(step, file=out)
                bw.report(total=total)

    job = continued(fn)
    assert (job.dir / "out.txt").read_text().split() == ["0", "1", "2"]
    assert "budwood: also saving these variables, so that the trial can resume: total\n" in job.log
    assert "cannot be saved" not in capsys.readouterr().err


def test_a_state_dict_is_not_taken_on_trust(continued):
    class Meter:
        def __init__(self):
            self.values = []
            self.calls = 0

        def state_dict(self):
            return {"values": list(self.values)}

        def load_state_dict(self, state):
            self.values = state["values"]

    def fn(config):
        meter = Meter()
        add = meter.values.append
        for step in bw.steps(3, meter=meter):
            add(step)
            meter.calls += 1
            bw.report(values=len(meter.values), calls=meter.calls)

    job = continued(fn)
    assert column(job, "values") == column(job, "calls") == [1, 2, 3]


def test_finding_can_be_turned_off(paused):
    def fn(config):
        total = 0
        for _ in bw.steps(3, state={}):
            total += 1
            bw.report(total=total)

    job = paused(fn, find_state=False)
    assert column(job, "total") == [1, 1, 1]


def test_an_object_whose_pickle_holds_only_its_arguments_comes_back_whole(continued):
    class Corridor:
        def __init__(self):
            self.settings = {"stride": 1}
            self.position = 0

        def __reduce__(self):
            return Corridor, ()

    def fn(config):
        env = Corridor()
        env.settings["stride"] = 5
        for _ in bw.steps(3, env=env):
            env.position += env.settings["stride"]
            bw.report(position=env.position)

    assert column(continued(fn), "position") == [5, 10, 15]


def test_state_is_found_behind_views_queues_weak_references_and_memory_maps(continued):
    class Key:
        pass

    def fn(config):
        arrays = {"a": np.zeros(1)}.values()
        waiting = queue.PriorityQueue()
        key = Key()
        counts = weakref.WeakKeyDictionary({key: 0})
        buffer = np.memmap("buffer", "f8", "w+", shape=3)
        for step in bw.steps(3, state={}):
            next(iter(arrays))[0] += 1
            waiting.put(step)
            counts[key] += 1
            buffer[step] = 1
            bw.report(total=sum(arrays)[0] + waiting.qsize() + counts[key] + buffer.sum())

    assert column(continued(fn), "total") == [4, 8, 12]


def test_a_set_that_shrinks_keeps_its_order(continued):
    def fn(config):
        unlabelled = set(range(300))
        for _ in bw.steps(4, state={}):
            for member in random.sample(list(unlabelled), 70):
                unlabelled.remove(member)
            bw.report(total=sum(unlabelled))

    assert len(set(column(continued(fn), "total"))) == 4


def test_a_slice_of_a_long_shared_list_is_saved_without_its_items(continued):
    def fn(config, rows):
        mine = rows[:1500]
        for _ in bw.steps(3, state={}):
            random.shuffle(mine)
            bw.report(first=mine[0]["x"][0], is_shared=any(mine[0] is row for row in rows))

    rows = [{"x": np.full(200, float(index))} for index in range(2000)]
    job = continued(fn, args={"rows": rows})
    assert column(job, "is_shared") == [True] * 3
    assert size_of(job.latest_checkpoint) < 200_000


def test_a_flag_a_bars_count_and_a_variable_that_only_a_query_reads_come_back(continued):
    def fn(config):
        table = pd.DataFrame({"age": range(10)})
        is_warm = threading.Event()
        limit = 0
        with tqdm(total=3, file=io.StringIO()) as bar:
            for step in bw.steps(3, state={}):
                older = len(table.query("age > @limit"))
                bw.report(older=older, is_warm=is_warm.is_set(), count=bar.n)
                limit = 2 * step + 2  # noqa: F841
                is_warm.set()
                bar.update()

    assert column(continued(fn, backend="local"), "older") == [9, 7, 5]
