"""Whole sweeps of Hydra apps, each in a process of its own."""

import os
import signal
import textwrap
from pathlib import Path

import yaml

import budwood as bw
from tests.helpers import column, notes, statuses, wait_for

HEAD = """\
import logging, os, sys, threading, time
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate, to_absolute_path
from omegaconf import OmegaConf

main = hydra.main(version_base="1.3", config_path="conf", config_name="config")

def note(name, value):
    with open(Path(__file__).with_name(name), "a") as file:
        print(value, file=file)

def wait_for(name):
    while not Path(__file__).with_name(name).exists():
        time.sleep(0.01)

class Watch:
    def on_multirun_start(self, **_):
        note("events", "sweep starts")

    def on_job_start(self, config, **_):
        note("events", f"{config.hydra.job.num} starts")

    def on_job_end(self, config, job_return, **_):
        note("events", f"{config.hydra.job.num} {job_return.status.name}")

    def on_multirun_end(self, **_):
        note("events", "sweep ends")
"""
WATCH = "+hydra.callbacks.watch._target_=__main__.Watch"
SWEEP = ("app.py", "--multirun", "hydra/sweeper=budwood")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def write_app(source):
    write("app.py", HEAD + textwrap.dedent(source))


def read(path):
    return yaml.safe_load(Path(path).read_text())


def sweep_folders():
    return sorted(Path.cwd().glob("multirun/*/*"))


def test_each_trial_is_a_hydra_job_and_none_waits_for_a_batch(scripts):
    write("data.txt", "10")
    write("conf/model/small.yaml", "size: 1")
    write("conf/model/large.yaml", "size: 2")
    write(
        "conf/config.yaml",
        """
        defaults: [model@net: small, _self_, override hydra/sweeper: budwood]
        offset: 0
        unwanted: 1
        hydra:
          job: {chdir: true}
          sweep: {subdir: '${hydra:job.num}'}
          sweeper:
            direction: maximize
            n_jobs: 2
            storage: null
            params:
              +x: range(1, 3)
              offset: 5, 6
        """,
    )
    write_app("""
        @main
        def app(cfg):
            number = HydraConfig.get().job.num
            logging.getLogger(__name__).info("job %d has the keys %s", number, sorted(cfg))
            Path("model.txt").write_text(str(cfg.x))
            if number == 0:
                wait_for("job-3")  # A barrier after the first two jobs would make this hang.
            if number == 1:
                Path(to_absolute_path("conf/model/large.yaml")).write_text("size: 1000")
            note(f"job-{number}", "ran")
            if (cfg.x, cfg.net.size) == (1, 1):
                raise ArithmeticError("too small")
            data = int(Path(to_absolute_path("data.txt")).read_text())
            return data * cfg.net.size + cfg.x + cfg.offset

        app()
    """)
    overrides = ("model@net=glob(*)", "offset=100", "~unwanted", WATCH)
    output = scripts.finish(scripts.start("app.py", "-m", *overrides), code=1)

    assert "1 of 4 trials failed" in output
    assert "ArithmeticError: too small" in output
    (folder,) = sweep_folders()
    run = bw.load(folder / "budwood")
    assert {trial.score for trial in run.trials} == {None, 112, 121, 122}
    for trial in run.trials:
        job = folder / str(trial.id)
        assert (job / "model.txt").read_text() == str(trial.config["x"])
        assert read(job / ".hydra/config.yaml")["x"] == trial.config["x"]
        (line,) = [line for line in notes(job / "app.log") if "has the keys" in line]
        assert line.endswith(f"job {trial.id} has the keys ['net', 'offset', 'x']")
        status = "FAILED" if trial.status == "failed" else "COMPLETED"
        assert {f"{trial.id} starts", f"{trial.id} {status}"} <= set(notes("events"))
    assert read(folder / "multirun.yaml")["hydra"]["sweeper"]["direction"] == "maximize"
    assert read(folder / "optimization_results.yaml") == {
        "name": "budwood",
        "best_params": {"+x": 2, "model@net": "large"},
        "best_value": 122,
        "best_output_dir": str(folder / str(run.best.id)),
    }


def test_the_same_command_continues_after_a_kill_and_after_ctrl_c(scripts):
    write("conf/config.yaml", "{x: 0, stamp: '${now:%S.%f}'}")
    write_app("""
        import budwood as bw

        @main
        def app(cfg):
            note("stamps", cfg.stamp)
            state = {"total": 0}
            for step in bw.steps(3, state=state):
                if cfg.x == 2 and step > 0:
                    note(f"at-{step}", "")
                    wait_for(f"go-{step}")
                with open(f"{HydraConfig.get().runtime.output_dir}/steps", "a") as file:
                    print(step, file=file)
                state["total"] += cfg.x
                bw.report(loss=state["total"])
            return state["total"]

        OmegaConf.register_new_resolver("clock", time.time_ns)
        app()
    """)
    settings = ("metric=loss", "n_jobs=1", "searcher=grid")
    command = (*SWEEP, "x=1,2", *(f"hydra.sweeper.{each}" for each in settings))
    command += ("+hydra.sweeper.checkpoint_every=0", "hydra.sweep.dir=multirun/${clock:}/${stamp}")

    killed = scripts.start(*command)
    wait_for(Path("at-1").exists)
    scripts.end_all()
    assert killed.returncode == -signal.SIGKILL

    Path("go-1").touch()
    interrupted = scripts.start(*command)
    wait_for(Path("at-2").exists)
    os.killpg(interrupted.pid, signal.SIGINT)
    wait_for(lambda: "Saving the running trials" in interrupted.stderr.readline())
    Path("go-2").touch()
    output = scripts.finish(interrupted, code=130)
    assert "Traceback" not in output

    output = scripts.finish(scripts.start(*command))
    (folder,) = sweep_folders()
    assert set(notes("stamps")) == {folder.name}
    assert [notes(folder / f"{number}/steps") for number in (0, 1)] == [["0", "1", "2"]] * 2
    run = bw.load(folder / "budwood")
    assert sorted(column(trial, "loss") for trial in run.trials) == [[1, 2, 3], [2, 4, 6]]
    assert read(folder / "optimization_results.yaml")["best_value"] == 3


def test_a_finished_sweep_says_so_and_changed_code_begins_a_new_one(scripts):
    write("conf/config.yaml", "{model: {_target_: models.score, x: 0}}")
    write("models.py", "def score(x): return x")
    write_app("main(lambda cfg: instantiate(cfg.model))()")
    command = ("-B", *SWEEP, "model.x=interval(1,2)", "hydra.sweeper.n_trials=1")
    scripts.finish(scripts.start(*command))

    output = scripts.finish(scripts.start(*command))
    assert "no trial ran, because this sweep is already finished" in output
    assert "raise hydra.sweeper.n_trials" in output
    assert "give a new hydra.sweeper.study_name" in output
    (old,) = sweep_folders()

    write("models.py", "def score(x): return -x")
    output = scripts.finish(scripts.start(*command))
    assert "differs in: the code." in output
    assert f"hydra.sweeper.path={old.relative_to(Path.cwd())}/budwood" in output
    scores = [read(each / "optimization_results.yaml")["best_value"] for each in sweep_folders()]
    assert scores[0] > 0 > scores[1]


def test_a_paused_trial_continues_in_its_folder_in_workers_that_are_no_forks(scripts):
    write("conf/config.yaml", "{defaults: [schema, _self_], double: '${twice:${rate}}'}")
    write_app("""
        import budwood as bw

        @dataclass
        class Schema:
            rate: float = 0
            double: float = 0

        class PauseOnce(bw.Scheduler):
            def after_step(self, run, trial):
                return bw.Decision.pause("a test") if trial.step == 1 else None

            def on_room(self, run):
                return bw.Decision.resume(run.paused[0], "a test") if run.paused else None

        ConfigStore.instance().store("schema", Schema)
        OmegaConf.register_new_resolver("twice", lambda value: 2 * value)
        threading.Thread(target=threading.Event().wait, daemon=True).start()

        @main
        def app(cfg):
            assert isinstance(OmegaConf.to_object(cfg), Schema)
            size = bw.suggest("size", bw.choice([7]))
            state = {"total": 0}
            for step in bw.steps(2, state=state):
                logging.getLogger(__name__).info("step %d", step)
                state["total"] += cfg.double
                cfg.rate *= 10
                bw.report(cost=state["total"], size=size)
            return state["total"], size

        app()
    """)
    settings = ("direction=[minimize,maximize]", "metric=[cost,size]", "n_trials=1")
    settings += ("scheduler={_target_:__main__.PauseOnce}",)
    overrides = (f"hydra.sweeper.{each}" for each in settings)
    scripts.finish(scripts.start(*SWEEP, "rate=choice(1)", WATCH, *overrides))

    (folder,) = sweep_folders()
    assert statuses(bw.load(folder / "budwood")) == ["completed"]
    assert [line[-6:] for line in notes(folder / "0/app.log")] == ["step 0", "step 1"]
    assert notes("events") == ["sweep starts", *["0 starts", "0 COMPLETED"] * 2, "sweep ends"]
    assert read(folder / "optimization_results.yaml")["solutions"] == [
        {"params": {"rate": 1, "size": 7}, "values": [22, 7], "output_dir": str(folder / "0")}
    ]


def test_a_sampler_from_the_defaults_list_is_explained_before_any_folder_is_made(scripts):
    write("conf/config.yaml", "defaults: [override hydra/sweeper/sampler: random]")
    write_app("main(lambda cfg: 0)()")
    output = scripts.finish(scripts.start(*SWEEP, "+x=1,2"), code=1)
    assert "set hydra.sweeper.searcher=random" in output
    assert "Traceback" not in output
    assert sorted(os.listdir()) == ["app.py", "conf"]


def test_another_app_imports_nothing_of_budwood(scripts):
    write("conf/config.yaml", "")
    write_app("main(lambda cfg: note('modules', ' '.join(sys.modules)))()")
    scripts.finish(scripts.start("app.py"))
    modules = Path("modules").read_text().split()
    assert [name for name in modules if "budwood" in name] == ["hydra_plugins.budwood_sweeper"]
