"""Putting the generated pages together."""

import re
from pathlib import Path

import griffe

from budwood.garbage import few_collections
from manual.commands import command_line_page
from manual.contents import Page, read_contents
from manual.docstrings import describe
from manual.markdown import anchor, join_blocks

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs/reference/api"
_NOTICE = "[//]: # (This page is generated from the source by `scripts/docs`. Do not edit it.)"
_FENCE_OR_HEADING_OR_CODE = re.compile(r"^```.*?^```|^#[^\n]*|(?<!\[)`([^`\n]+)`", re.M | re.S)


def load_source() -> griffe.Module:
    """Read the package without importing it, so that no optional library is needed."""
    with few_collections():
        return griffe.load("budwood", search_paths=[ROOT / "src"], allow_inspection=False)


def generate(package: griffe.Module | None = None) -> dict[str, str]:
    """Returns the text of each page by its file name. Raises if a description is missing."""
    package = package or load_source()
    contents = read_contents()
    file_of_name = {entry.name: file for file, page in contents.items() for entry in page.entries}
    pages = {"command-line.md": command_line_page()}
    for file, page in contents.items():
        pages[file] = _page(package, page, file, file_of_name)
    return {file: join_blocks([text, _NOTICE]) + "\n" for file, text in pages.items()}


def _page(package: griffe.Module, page: Page, file: str, file_of_name: dict[str, str]) -> str:
    blocks = [f"# {page.title}", page.introduction.strip()]
    for entry in page.entries:
        targets = {
            name: f"{'' if other_file == file else other_file}#{anchor(name)}"
            for name, other_file in file_of_name.items()
            if name != entry.name
        }
        blocks.append(_with_links(describe(package, entry), targets))
    return join_blocks(blocks)


def _with_links(text: str, targets: dict[str, str]) -> str:
    """Make each name in code font a link, if the reference has an entry of that name."""

    def link(match: re.Match[str]) -> str:
        if match[1] not in targets:
            return match[0]
        return f"[{match[0]}]({targets[match[1]]})"

    return _FENCE_OR_HEADING_OR_CODE.sub(link, text)
