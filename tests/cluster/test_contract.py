from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import notes, wait_for

BACKENDS = ["local", "ray", "mpi"]


@pytest.fixture
def passes(on, scripts):
    def run(program, backend):
        Path("done").unlink(missing_ok=True)
        scripts.finish(on(backend)("-m", "tests.cluster.contract", program, backend))
        wait_for(lambda: not scripts.alive(), seconds=5)
        return len(notes("done")) == 1

    return run


@pytest.mark.slow_except("search-local", "search-ray", "search-mpi", "group-mpi")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", ["search", "group", "servers"])
def test_a_back_end_keeps_the_contract(passes, program, backend):
    assert passes(program, backend)


@pytest.mark.slow
def test_an_ordered_population_is_the_same_on_every_back_end(passes):
    lineages = set()
    for backend in BACKENDS:
        assert passes("population", backend)
        lineages.add(Path("lineage").read_text())
        for name in ("run", "roots", "families"):
            Path(name).rename(f"{name}-{backend}")
    assert len(lineages) == 1


@pytest.mark.slow_except("ray")
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_command_line_tunes_a_program_there(on, scripts, backend):
    Path("logged.py").write_text("import wandb\nwandb.log({'loss': wandb.init().config.x})")
    line = f"-m budwood run -p x=grid(3,1,2) --minimize loss --path run --backend {backend}"
    scripts.finish(on(backend)(*line.split(), "--", "logged.py"))
    assert [trial.score for trial in bw.load("run").trials] == [3, 1, 2]


def test_a_host_keeps_what_its_own_import_gives_and_says_so(on, scripts):
    Path("settings.py").write_text("SCALE = 1\nTEN = 10\nOPTIONS = {'depth': 1}")
    Path("data.txt").write_text("5")
    script = scripts.write("""
        import settings
        from settings import OPTIONS
        settings.SCALE = 10
        OPTIONS["depth"] = 2

        def fn(config):
            Path("seen").write_text(f"{settings.SCALE} {open('data.txt').read()}")
            assert settings.OPTIONS is OPTIONS
            return OPTIONS["depth"]

        bw.train(fn, minimize="y", path="run", backend="mpi", working_dir="trial")
    """)
    output = scripts.finish(on("mpi")(script))
    job = bw.load("run").best
    assert "trials do not see the driver's value of settings.SCALE, but" in output
    assert [path.name for path in job.dir.iterdir()] == ["seen"]
    assert (job.score, (job.dir / "seen").read_text()) == (2, "1 5")
