"""The manual as a site: its reference is complete and current, and it builds with no warning."""

import re
import subprocess
import sys

import pytest

from manual.contents import Entry, read_contents
from manual.docstrings import MissingDescription, describe
from manual.pages import API_FOLDER, DOCS, ROOT, generate, load_source

_ADDRESS_OF_ANOTHER_HOST = re.compile(
    r"""(?: <[^<>]*\s(?:href|src|srcset|action|data|poster)= | url\( | @import\s )
        \s* ["']? \s* ((?:\w+:)?//[^\s"')>]+)""",
    re.VERBOSE,
)


@pytest.fixture(scope="module")
def package():
    return load_source()


def test_the_generated_reference_is_up_to_date(package):
    pages = generate(package)
    for path, text in pages.items():
        assert (DOCS / path).read_text(encoding="utf-8") == text, (
            f"run scripts/docs to renew {path}"
        )
    assert {f"{API_FOLDER}/{file.name}" for file in (DOCS / API_FOLDER).iterdir()} <= pages.keys()


def test_the_reference_has_every_public_name(package):
    integrations = package["integrations"].modules
    modules = [package, package["torch"]]
    modules += [module for name, module in integrations.items() if not name.startswith("_")]
    public = {f"{module.path}.{name}" for module in modules for name in module.exports}
    entries = [entry for page in read_contents().values() for entry in page.entries]
    assert public == {entry.import_path for entry in entries if not entry.path}


@pytest.mark.parametrize(
    ("name", "path", "text_to_remove", "complaint"),
    [
        ("bw.tune", "tune", r"    grace: .*\n", "does not describe `grace`"),
        ("bw.uniform", "uniform", r"`mutable=False`", "does not describe `mutable`"),
        ("bw.barrier", "barrier", r"(?s).*", "bw.barrier has no docstring"),
        ("bw.Trial", "Trial.score", r"(?s).*", "Trial.score has no docstring"),
    ],
)
def test_a_missing_description_is_refused(
    package, monkeypatch, name, path, text_to_remove, complaint
):
    docstring = package[path].docstring
    monkeypatch.setattr(docstring, "value", re.sub(text_to_remove, "", docstring.value))
    with pytest.raises(MissingDescription, match=complaint):
        describe(package, Entry(name, constructor=name != "bw.Trial"))


def test_the_site_builds_with_no_warning_and_names_no_other_host(tmp_path):
    """`mkdocs.yml` makes a broken link or anchor, or a page outside the navigation, an error."""
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "bw.tune" in (tmp_path / "search/search_index.json").read_text(encoding="utf-8")
    for file in [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]:
        assert _ADDRESS_OF_ANOTHER_HOST.findall(file.read_text(encoding="utf-8")) == [], file
