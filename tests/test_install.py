"""Installing as users do, into an empty environment."""

import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from benchmarks.browser import dashboard

ROOT = Path(__file__).parent.parent
SEARCH = (
    "import budwood as bw; "
    "bw.tune(lambda c: c['x'], {'x': bw.uniform(0, 1)}, minimize='y', trials=9, path='r')"
)


def call(*line, code=0):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(requirement):
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "env/bin/python",
        "install",
        "--no-compile",
        requirement,
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_search_the_commands_and_the_dashboard_work(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shutil.copytree(ROOT / "src", "clone/src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "clone")
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./clone")
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test commit -m test"):
            call("git", "-C", "clone", *words.split())
        url = f"git+file://localhost{tmp_path}/clone"
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    python, budwood = "env/bin/python", "env/bin/budwood"

    if source == "wheel":
        install(f"budwood @ {url}")
        call(python, "-c", SEARCH)
        for line, extra in (
            ("dashboard r", "ui"),
            ("report r", "ui"),
            ("export r t.parquet", "parquet"),
        ):
            assert f"pip install 'budwood[{extra}]'" in call(budwood, *line.split(), code=2)
        for name in (
            "torch",
            *(f"integrations.{n}" for n in ("lightning", "transformers", "mlflow")),
        ):
            advice = f"pip install 'budwood[{name.rpartition('.')[2]}]'"
            assert advice in call(python, "-c", f"import budwood.{name}", code=1)
    install(f"budwood[ui] @ {url}")
    shutil.rmtree("clone")
    call(python, "-c", SEARCH)
    Path("logs.py").write_text("import wandb; wandb.log({'loss': wandb.config.x})")
    assert "loss=2" in call(budwood, *"run -p x=grid(3,2) --minimize loss logs.py".split())
    with dashboard("r", python) as address:
        for path in ("", "app.js", "plotly.js", "api/view/parallel"):
            assert len(build_opener(ProxyHandler({})).open(f"{address}/{path}").read()) > 500
