"""A fork server that is a new interpreter gives a trial what a fork of the driver would."""

import textwrap
from pathlib import Path

import pytest

import budwood as bw

BOTH_WAYS = """
import threading
bw.train(fn, path="forked", quiet=True)
threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
bw.train(fn, path="spawned", quiet=True)
"""


def run_both_ways(scripts, source):
    """Returns what the script's `fn` saw in a fork and in a new interpreter, and the output."""
    output = scripts.run(textwrap.dedent(source) + BOTH_WAYS)
    forked, spawned = (bw.load(path).best.history[0]["seen"] for path in ("forked", "spawned"))
    return forked, spawned, output


def write_module(name, source):
    Path(f"{name}.py").write_text(textwrap.dedent(source))


def test_the_users_modules_have_the_values_that_the_script_gave_them(scripts):
    write_module(
        "settings",
        """
        import logging, os, threading
        os.environ["MODE"] = "imported"
        SCALE = 1
        LAYERS = [1]
        OPTIONS = {"depth": 1}
        SHARED = {"rate": 1}
        NAMES = {"a", "b", "c", "d"}
        MISSING = object()
        LOCK = threading.Lock()
        log = logging.getLogger(__name__)
        is_registered = False

        class Config:
            width = 1

        config = Config()

        def constant(value):
            return lambda: value

        schedule = constant(1)

        def activation():
            return "original"

        def register():
            global is_registered
            if not is_registered:
                logging.addLevelName(5, "TRACE")
                is_registered = True

        def describe(options=OPTIONS, marker=MISSING):
            register()
            trace = logging.getLevelName(5)
            return [options, SHARED, marker is MISSING, config.seed, activation(), trace]
        """,
    )
    write_module("model", "from settings import LAYERS")
    write_module("late", "SIZE = 1")
    forked, spawned, output = run_both_ways(
        scripts,
        """
        import late, model, settings
        from settings import SHARED

        os.environ["MODE"] = "script"
        late.SIZE = 7
        settings.SCALE = 10
        settings.LAYERS = [2, 3]
        settings.OPTIONS["depth"] = 4
        settings.Config.width = 5
        settings.config.seed = 6
        settings.ADDED = "new"
        settings.activation = lambda: "patched"
        settings.schedule = settings.constant(9)
        settings.register()

        def fn(config):
            import late

            SHARED["rate"] = 8
            seen = [settings.SCALE, settings.LAYERS, model.LAYERS, settings.Config.width, late.SIZE]
            seen += [settings.schedule(), settings.ADDED, os.environ["MODE"], *settings.describe()]
            return {"seen": repr(seen)}
        """,
    )
    expected = [10, [2, 3], [1], 5, 7, 9, "new", "script"]
    expected += [{"depth": 4}, {"rate": 8}, True, 6, "patched", "TRACE"]
    assert forked == spawned == repr(expected)
    assert output == ""


@pytest.mark.linux
def test_a_value_that_cannot_be_sent_is_named(scripts):
    write_module("database", "connection = None\ntable = None")
    forked, spawned, output = run_both_ways(
        scripts,
        """
        import database, sqlite3
        database.connection = sqlite3.connect(":memory:")
        database.table = bytes(65 << 20)

        def fn(config):
            return {"seen": database.connection is not None}
        """,
    )
    assert (forked, spawned) == (True, False)
    assert output.count("the driver's value of database.connection, database.table,") == 1


def test_the_switches_that_the_script_has_set_are_set(scripts):
    forked, spawned, _ = run_both_ways(
        scripts,
        """
        import decimal, numpy, warnings
        numpy.seterr(divide="raise")
        decimal.getcontext().prec = 3
        sys.setrecursionlimit(2345)
        warnings.filterwarnings("error", "serious")

        def fn(config):
            import decimal
            seen = [numpy.geterr()["divide"], decimal.getcontext().prec, sys.getrecursionlimit()]
            try:
                warnings.warn("serious")
            except UserWarning:
                return {"seen": repr(seen)}
        """,
    )
    assert forked == spawned == "['raise', 3, 2345]"


def test_the_scripts_classes_are_found_by_name(scripts):
    forked, spawned, _ = run_both_ways(
        scripts,
        """
        import pickle
        calls = 0

        class Net:
            pass

        class Unmentioned(Net):
            def count(self):
                return calls

        Path("model.pickle").write_bytes(pickle.dumps(Unmentioned()))

        def fn(config):
            global calls
            calls += 1
            model = pickle.loads(Path("model.pickle").read_bytes())
            copy = pickle.loads(pickle.dumps(Net()))
            return {"seen": repr([type(copy) is Net, isinstance(model, Net), model.count()])}
        """,
    )
    assert forked == spawned == "[True, True, 1]"


def test_a_global_is_found_by_a_computed_name(scripts):
    forked, spawned, _ = run_both_ways(
        scripts,
        """
        small_width = 4

        def build_small():
            return 3

        def fn(config):
            return {"seen": globals()["build_small"]() * eval("small_width")}
        """,
    )
    assert forked == spawned == 12


def test_a_module_that_was_loaded_from_a_path_keeps_its_classes(scripts):
    Path("elsewhere").mkdir()
    write_module(
        "elsewhere/experiment",
        """
        import pickle

        class Net:
            pass

        def fn(config):
            return {"seen": type(pickle.loads(pickle.dumps(Net()))) is Net}
        """,
    )
    forked, spawned, _ = run_both_ways(
        scripts,
        """
        from importlib.util import module_from_spec, spec_from_file_location
        spec = spec_from_file_location("experiment", "elsewhere/experiment.py")
        sys.modules["experiment"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        fn = module.fn
        """,
    )
    assert forked == spawned == 1
