"""`budwood run` on programs that use logging, argparse, Hydra or TensorBoard in their own way."""

import os
import sys
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import column

RUN = "run --minimize loss --path r"
LOGGING = """
import logging, sys, time
from tqdm import tqdm
logging.basicConfig(level=logging.INFO)
for loss in tqdm([3, 1, 2], postfix={"loss": 0}):
    logging.info("loss=%s", loss)
"""


@pytest.fixture
def run(cli, write):
    """Runs a program, and gives the trials with all that the command printed."""

    def call(source, flags="-p x=1", arguments="", code=0):
        write("program.py", source)
        output = cli(f"{RUN} {flags} -- program.py {arguments}", code=code)
        return bw.load("r").trials, output

    return call


@pytest.mark.parametrize(
    ("ending", "losses", "warning"),
    [
        ("", [3, 1, 2], "to have poor trials stopped early, give --results-from stderr"),
        ("print('loss=3', 'loss=1', 'loss=2', sep='\\n')", [3, 1, 2], None),
        ("print('loss=7')", [7], "another value through its standard error"),
    ],
)
def test_logged_results_count_unless_the_program_prints_its_own(run, ending, losses, warning):
    (trial,), output = run(LOGGING + ending, r"-p x=1 --pattern 'loss=(\S+)'")
    assert column(trial, "loss") == losses
    assert "INFO:root:loss=3" in trial.log
    assert warning in output if warning else "budwood:" not in output


def test_the_chosen_stream_alone_is_read_while_the_program_runs(run):
    source = "print('loss=7')" + LOGGING + "time.sleep(600)"
    flags = r"-p x=1 --pattern 'loss=(\S+)' --results-from stderr --max-steps 2"
    (trial,), _ = run(source, flags)
    assert (column(trial, "loss"), trial.reason) == ([3, 1], "reached max_steps")


def test_logged_dicts_are_cut_at_max_steps_like_printed_ones(run):
    source = "for n in range(3): print('INFO', {'loss': n, 'size': -n})"
    (trial,), output = run(source, "-p x=1 --max-steps 2")
    assert (column(trial, "size"), trial.reason) == ([0, -1], "reached max_steps")
    assert "more than --max-steps times" in output


def test_no_scheduler_throws_away_the_results_of_a_program_that_has_exited(run):
    source = """
import sys
for loss in [1, 1, 1] if sys.argv[1] == "quick" else [5, 4, 0]:
    print({"loss": loss}, file=sys.stderr)
"""
    flags = "-p x=grid(quick,slow) --max-steps 3 --scheduler asha --parallel 1"
    trials, _ = run(source, flags, "{x}")
    assert [(trial.status, trial.score) for trial in trials] == [("completed", 1), ("completed", 0)]


def test_results_that_come_too_late_for_a_loop_are_refused_with_the_cure(run):
    source = "import budwood as bw\nfor step in bw.steps(2): print('INFO', {'loss': step})"
    (trial,), _ = run(source, code=1)
    assert "give --results-from stdout" in trial.error


def test_the_error_shows_the_line_that_could_not_be_read(run):
    (trial,), _ = run("import numpy; print({'loss': numpy.ones(2)})", code=1)
    assert "\"{'loss': array([#, #])}\" is left out" in trial.error


def test_the_cure_for_refused_arguments_is_named_and_works(run):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--hidden", type=int, nargs="+")
        parser.add_argument("--balanced", action="store_true")
        parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--text")
        given = parser.parse_args()
        print({"loss": sum(given.hidden) + given.balanced + given.amp})
        """
    flags = "-p 'hidden=choice([[8, 4]])' -p balanced=false -p amp=false -p text=true"
    cure = "'{flag:hidden}' '{flag:balanced}' '{toggle:amp}'"
    (trial,), _ = run(source, flags, code=1)
    assert f"add {cure} to the command" in trial.error
    trials, _ = run(source, f"{flags} --retry-failed", cure)
    assert trials[-1].score == 12


def test_a_missing_module_points_to_the_python_on_the_path(run, monkeypatch):
    Path("bin").mkdir()
    Path("bin/python").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    (trial,), _ = run("import only_in_my_environment", code=1)
    assert "bin/python, give a command that begins with python" in trial.error


HYDRA_APP = """
import hydra

@hydra.main(version_base=None)
def main(config):
    {}

main()
"""


def test_a_hydra_app_returns_its_score_and_has_a_folder_of_its_own(run):
    pytest.importorskip("hydra")
    source = HYDRA_APP.format("return config.clip or 9")
    # The year stands in for a second in which both trials start.
    arguments = "{args_append_hydra} 'hydra.run.dir=out/${now:%Y}'"
    trials, _ = run(source, "-p 'clip=grid(null, 2)' --real-wandb", arguments)
    assert [trial.score for trial in trials] == [9, 2]
    assert len(list(Path("out").glob("*/.hydra"))) == 2


def test_a_hydra_app_that_gets_flags_is_pointed_to_its_macro(run):
    pytest.importorskip("hydra")
    (trial,), _ = run(HYDRA_APP.format("return 1"), code=1)
    assert "pass the values with '{args_hydra}'" in trial.error


def test_what_a_hydra_app_prints_wins_over_what_it_returns(run):
    pytest.importorskip("hydra")
    source = HYDRA_APP.format("print({'loss': 1}); return 5")
    (trial,), output = run(source, "-p +clip=null", "{args_no_hyphens} hydra.run.dir=fixed")
    assert column(trial, "loss") == [1]
    assert "another value through the value that it returned" in output
    assert "Hydra gets the text 'None'" in output
    assert Path("fixed/.hydra").exists()


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [("", "returned a tuple. Let it return a number"), ("env PYTHONPATH=.", "its PYTHONPATH")],
)
def test_a_return_value_that_does_not_get_through_is_explained(cli, write, wrapper, message):
    pytest.importorskip("hydra")
    write("app.py", HYDRA_APP.format("return 1, 2"))
    command = f"{wrapper} {{interpreter}} app.py {{args_append_hydra}}"
    assert message in cli(f"{RUN} -p x=1 -- {command}", code=1)


def test_a_swept_group_is_merged_into_the_defaults_of_the_script(run):
    source = """
        import wandb
        defaults = {"net": {"rate": 0.5, "head": {"width": 1, "depth": 2}}}
        wandb.init(config=defaults)
        wandb.config.update({"net": None})
        assert wandb.config.net == {"rate": 0.5, "head": {"width": 4, "depth": 2}}
        wandb.log({"loss": defaults["net"]["head"]["width"]})
        """
    (trial,), _ = run(source, "-p 'net={head: {width: 4}}'")
    assert trial.score == 1


def test_scalars_for_tensorboard_are_results_if_wandb_syncs_them(cli, write):
    pytest.importorskip("tensorboard")
    write(
        "program.py",
        """
        import wandb
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        wandb.init(sync_tensorboard=True)
        train, val = EventFileWriter("logs/train"), EventFileWriter("logs/val")
        for step in 1, 2:
            for writer, loss in (train, -step), (val, step):
                summary = {"value": [{"tag": "loss", "simple_value": loss}]}
                writer.add_event(Event(step=step, summary=summary))
        """,
    )
    cli("run --minimize val/loss --path r -p x=1 program.py")
    trial = bw.load("r").best
    assert (column(trial, "val/loss"), column(trial, "train/loss")) == ([1, 2], [-1, -2])
