"""Installing as users do, into an empty environment."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from benchmarks.browser import dashboard
from budwood.minimums import install_command

ROOT = Path(__file__).parent.parent
SEARCH = (
    "import budwood as bw; "
    "bw.tune(lambda c: c['x'], {'x': bw.uniform(0, 1)}, minimize='y', trials=9, path='r')"
)
PYTHON = "env/bin/python"
BUDWOOD = "env/bin/budwood"


def call(*line, code=0):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(requirement):
    call(sys.executable, "-m", "pip", "--python", PYTHON, "install", "--no-compile", requirement)


def build_wheel():
    """Returns the URL of a wheel that is built from the clone."""
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./clone")
    (wheel,) = Path.cwd().glob("*.whl")
    return wheel.as_uri()


def make_repository():
    """Returns the URL of the clone, once the clone is a Git repository."""
    for words in ("init", "add .", "-c user.name=test -c user.email=test commit -m test"):
        call("git", "-C", "clone", *words.split())
    return f"git+file://localhost{Path.cwd()}/clone"


def check_that_missing_extras_are_named():
    extra_of_command = {"dashboard r": "ui", "report r": "ui", "export r t.parquet": "parquet"}
    for command, extra in extra_of_command.items():
        assert install_command(extra) in call(BUDWOOD, *command.split(), code=2)
    module_of_extra = {
        "torch": "budwood.torch",
        "lightning": "budwood.integrations.lightning",
        "transformers": "budwood.integrations.transformers",
        "mlflow": "budwood.integrations.mlflow",
    }
    for extra, module in module_of_extra.items():
        assert install_command(extra) in call(PYTHON, "-c", f"import {module}", code=1)


def check_that_the_advice_works_as_typed():
    advice = call(BUDWOOD, "report", "r", code=2).partition("run: ")[2]
    call(sys.executable, "-m", "pip", "--python", PYTHON, *shlex.split(advice)[1:], "--no-compile")
    call(BUDWOOD, "report", "r")


def check_that_hydra_would_find_the_sweeper():
    """An `__init__.py` in the namespace package would hide the plugins of other projects."""
    (plugins,) = Path("env").glob("lib/*/site-packages/hydra_plugins")
    assert [file.name for file in plugins.glob("*.py")] == ["budwood_sweeper.py"]


@pytest.mark.slow
def test_a_search_the_commands_and_the_dashboard_work(monkeypatch):
    """The plain package comes from a wheel, and then the package with the dashboard from Git."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shutil.copytree(ROOT / "src", "clone/src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "clone")
    call(sys.executable, "-m", "venv", "--without-pip", "env")

    install(f"budwood @ {build_wheel()}")
    call(PYTHON, "-c", SEARCH)
    check_that_missing_extras_are_named()
    check_that_the_advice_works_as_typed()
    check_that_hydra_would_find_the_sweeper()

    call(sys.executable, "-m", "pip", "--python", PYTHON, "uninstall", "--yes", "budwood")
    shutil.rmtree("r")
    install(f"budwood[ui] @ {make_repository()}")
    shutil.rmtree("clone")
    call(PYTHON, "-c", SEARCH)
    Path("logs.py").write_text("import wandb; wandb.log({'loss': wandb.config.x})")
    assert "loss=2" in call(BUDWOOD, *"run -p x=grid(3,2) --minimize loss logs.py".split())
    without_proxy = build_opener(ProxyHandler({}))
    with dashboard("r", python=PYTHON) as address:
        for path in ("", "app.js", "plotly.js", "api/view/parallel"):
            assert len(without_proxy.open(f"{address}/{path}").read()) > 500
