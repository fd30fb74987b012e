import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import budwood as bw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.M | re.S)


def python(page):
    after = (re.sub(r"(?m)^(-.*\n|[ +])", "", diff) for diff in blocks(page, "diff"))
    return "\n".join([*after, *blocks(page, "python")])


def commands(page):
    return "".join(block for block in blocks(page, "sh") if block.startswith("budwood"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python(page) or commands(page)], ids=lambda page: page.name
)
def test_the_snippets_run(scripts, page):
    for name, text in blocks(page, r'\w+ title="([\w.]+)"'):
        Path(name).write_text(text)
    Path("page.py").write_text(python(page))
    starts_a_run = bool(re.search(r"bw\.(tune|train)\(", python(page)))
    assert ("Run folder: " in scripts.finish(scripts.start("page.py"))) == starts_a_run
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["sh", "-ec", commands(page)], env=os.environ | {"PATH": path}, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / (file or page.name)).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.M)
            names = (re.sub(r"[^\w -]", "", heading).lower() for heading in headings)
            assert anchor in ["", *(name.replace(" ", "-") for name in names)]


def test_the_reference_has_every_argument():
    text = (ROOT / "docs/reference.md").read_text()
    tune, train = (list(inspect.signature(fn).parameters)[2:] for fn in (bw.tune, bw.train))
    assert [name for name in tune if f"`{name}`{'' if name in train else '*'}" not in text] == []
    assert [name for name in bw.__all__ if not re.search(rf"`(bw\.)?{name}[`(]", text)] == []
