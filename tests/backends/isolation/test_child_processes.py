from pathlib import Path

import pytest

import budwood as bw

POOLS = """
import multiprocessing, settings, threading
from concurrent.futures import ProcessPoolExecutor

settings.SCALE = 10
offset = None

class Sample:
    def __init__(self, value):
        self.value = value

def set_offset(value):
    global offset
    offset = value

def scale(sample):
    return Sample(sample.value * settings.SCALE + offset)

def fn(config):
    context = multiprocessing.get_context(config["method"])
    with ProcessPoolExecutor(1, context, set_offset, [1]) as pool:
        results = list(pool.map(scale, [Sample(1), Sample(2)]))
    assert all(type(result) is Sample for result in results)
    return sum(result.value for result in results)

def main():
    space = {"method": bw.grid(["fork", "spawn", "forkserver"])}
    bw.tune(fn, space, minimize="y", path="forked")
    threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
    bw.tune(fn, space, minimize="y", path="spawned")

"""


@pytest.mark.slow_except("no guard")
@pytest.mark.parametrize(
    "call", ["main()", "if __name__ == '__main__':\n    main()"], ids=["no guard", "guard"]
)
def test_a_pool_works_with_the_scripts_names_under_every_start_method(scripts, call):
    Path("settings.py").write_text("SCALE = 1")
    scripts.run(POOLS + call)
    for path in ("forked", "spawned"):
        assert [(trial.score, trial.error) for trial in bw.load(path).trials] == [(32, None)] * 3
    assert not scripts.alive()


def test_a_child_gets_a_function_that_is_defined_under_the_guard(scripts):
    scripts.run("""
        import multiprocessing

        if __name__ == "__main__":
            def double(value):
                return 2 * value

            def fn(config):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    return pool.apply(double, [4])

            bw.train(fn, minimize="y", path="run", timeout=60)
    """)
    assert bw.load("run").best.score == 8
