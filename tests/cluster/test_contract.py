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


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("program", ["search", "group", "servers"])
def test_a_back_end_keeps_the_contract(passes, program, backend):
    assert passes(program, backend)


def test_an_ordered_population_is_the_same_on_every_back_end(passes):
    lineages = set()
    for backend in BACKENDS:
        assert passes("population", backend)
        lineages.add(Path("lineage").read_text())
        for name in ("run", "roots", "families"):
            Path(name).rename(f"{name}-{backend}")
    assert len(lineages) == 1


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_command_line_tunes_a_program_there(on, scripts, backend):
    Path("logged.py").write_text("import wandb\nwandb.log({'loss': wandb.init().config.x})")
    line = f"-m budwood run -p x=grid(3,1,2) --minimize loss --path run --backend {backend}"
    scripts.finish(on(backend)(*line.split(), "--", "logged.py"))
    assert [trial.score for trial in bw.load("run").trials] == [3, 1, 2]
