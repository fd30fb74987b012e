"""The manual: its snippets run, its links lead somewhere, and its reference is complete."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import WITHOUT_COMPILER

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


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


def environment(page):
    """Only the pages that use a framework or torch's compiler wait for the compiler's import."""
    needs_compiler = re.search(r"compile|torch\.export|lightning|transformers", python(page))
    return {} if needs_compiler else WITHOUT_COMPILER


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python(page) or commands(page)],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_snippets_run(scripts, page):
    for name, text in blocks(page, r'\w+ title="([\w.]+)"'):
        Path(name).write_text(text)
    Path("page.py").write_text(python(page))
    starts_a_run = bool(re.search(r"bw\.(tune|train)\(", python(page)))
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


def test_the_reference_has_every_argument():
    text = (ROOT / "docs/reference.md").read_text()
    tune_options = list(inspect.signature(bw.tune).parameters)[2:]
    train_options = list(inspect.signature(bw.train).parameters)[2:]
    for name in tune_options:
        mark = "" if name in train_options else "*"  # A star marks what only `bw.tune` takes.
        assert f"`{name}`{mark}" in text
    for name in bw.__all__:
        assert re.search(rf"`(bw\.)?{name}[`(]", text), name
