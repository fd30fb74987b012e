import inspect
import re
from pathlib import Path

import pytest

import budwood as bw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_the_snippets_run(scripts, page):
    Path("page.py").write_text("\n".join(snippets(page)))
    starts_a_run = bool(re.search(r"bw\.(tune|train)\(", "".join(snippets(page))))
    assert ("Run folder: " in scripts.finish(scripts.start("page.py"))) == starts_a_run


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
