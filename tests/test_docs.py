"""The manual: its snippets run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from budwood.system import forks
from tests import page_server
from tests.helpers import WITHOUT_COMPILER, Scripts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FIRST_PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md"]
"""A new user starts with these pages, so they always run in a new interpreter."""
SLOW_PAGES = [
    ROOT / "docs/guides/continue-a-run.md",
    ROOT / "docs/guides/debug.md",
    ROOT / "docs/guides/read-results.md",
]
"""These pages start many runs or commands, so they run only under `scripts/check --all`."""


def blocks(page, kind):
    """Returns the fenced blocks whose opening line matches the regular expression `kind`."""
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.M | re.S)


def python(page):
    """Returns the page's Python as one script. A diff counts as the code after the change."""
    changed = [re.sub(r"(?m)^(-.*\n|[ +])", "", diff) for diff in blocks(page, "diff")]
    return "\n".join([*changed, *blocks(page, "python")])


def anchors(file):
    """Returns the names by which links reach the headings of a file."""
    headings = re.findall(r"^#+ (.*)", file.read_text(errors="replace"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def commands(page):
    """Returns the page's `budwood` commands as one shell script."""
    return "".join(block for block in blocks(page, "sh") if block.startswith("budwood"))


def needs_compiler(page):
    """Only the pages that use a framework, DDP or torch's compiler wait for that import."""
    users = r"compile|torch\.export|DistributedDataParallel|lightning|transformers"
    return bool(re.search(users, python(page)))


def environment(page):
    return {} if needs_compiler(page) else WITHOUT_COMPILER


def slow_imports(page):
    """Returns the slow libraries that the page imports.

    No other library may be imported ahead of the page, as Budwood acts on what has been imported.
    """
    imported = " ".join(re.findall(r"(?m)^(?:import|from) (\S+)", python(page)))
    modules = []
    if re.search(r"torch|lightning|transformers", imported):
        modules += ["torch", "torch._dynamo"] if needs_compiler(page) else ["torch"]
    if re.search(r"sklearn|xgboost|lightgbm", imported):  # The last two import scikit-learn.
        modules.append("sklearn.model_selection")
    return tuple(modules)


@pytest.fixture(scope="module")
def run_in_a_fork(tmp_path_factory):
    """A function that runs `page.py` in a fork of a process that has the page's slow imports."""
    scripts = Scripts(tmp_path_factory.mktemp("page-servers"))
    idle_servers = {}

    def run(page):
        modules = slow_imports(page)
        # A server whose page hangs is not put back, so it holds up no later page.
        server = idle_servers.pop(modules, None) or scripts.start(
            page_server.__file__,
            *modules,
            env=environment(page),
            stdin=subprocess.PIPE,
            stderr=None,
        )
        print(Path("page.py").resolve(), file=server.stdin, flush=True)
        exit_code = int(server.stdout.readline())
        idle_servers[modules] = server
        output = Path(page_server.OUTPUT).read_text()
        assert exit_code == 0, output
        return output

    yield run
    scripts.end_all()
    for server in scripts.started:
        server.stdin.close()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page in SLOW_PAGES else [])
        for page in PAGES
        if python(page) or commands(page)
    ],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_snippets_run(scripts, run_in_a_fork, page):
    for name, text in blocks(page, r'\w+ title="([\w.]+)"'):
        Path(name).write_text(text)
    Path("page.py").write_text(python(page))
    starts_a_run = bool(re.search(r"bw\.(tune|train)\(", python(page)))
    if slow_imports(page) and page not in FIRST_PAGES and forks.FORKS_CAN_RUN_ON:
        output = run_in_a_fork(page)
    else:
        output = scripts.finish(scripts.start("page.py", env=environment(page)))
    assert ("Run folder: " in output) == starts_a_run
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["sh", "-ec", commands(page)], env=os.environ | {"PATH": path}, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert anchor in ["", *anchors(target)], f"{page.name} links to {file}#{anchor}"


def test_the_architecture_names_only_code_that_exists():
    package = ROOT / "src/budwood"
    source = "\n".join(file.read_text() for file in package.rglob("*.py"))
    text = (ROOT / "docs/architecture.md").read_text()
    for path in re.findall(r"`(\w+/[\w/.]*)`", text):
        assert (package / path).exists() or (ROOT / path).exists(), path
    for class_name, method in re.findall(r"`([A-Z]\w+)(?:\.(\w+))?`", text):
        definition = re.search(
            rf"^(class {class_name}\b|{class_name} =)(.*\n)(\s.*\n|\n)*", source, re.M
        )
        assert definition, class_name
        assert not method or f"def {method}(" in definition[0], f"{class_name}.{method}"
