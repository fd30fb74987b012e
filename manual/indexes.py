"""The pages that list the guides and the reference, for readers who have no site's navigation."""

import posixpath
from collections.abc import Callable
from pathlib import Path

import yaml

from manual.markdown import join_blocks

_INTRODUCTIONS = {
    "Guides": """\
Each guide shows how to do one task, and starts with a whole example. If you are new to Budwood,
take the [tutorial](../tutorial.md) first.""",
    "Reference": """\
The first group of pages describes every function, class and command. The other pages give the rules
and limits of one subject each.

The public interface is what `import budwood as bw`, `budwood.torch` and the modules of
`budwood.integrations` offer, together with the command line. The dashboard's HTTP routes are not a
part of that interface.""",
}


def index_pages(settings: Path, read_page: Callable[[str], str]) -> dict[str, str]:
    """Returns each list's text by its path, with the groups and the order of the navigation."""
    navigation = yaml.safe_load(settings.read_text(encoding="utf-8"))["nav"]
    sections = {title: content for item in navigation for title, content in item.items()}
    pages = {}
    for title, introduction in _INTRODUCTIONS.items():
        index_path, *groups = sections[title]
        blocks = [f"# {title}", introduction]
        for group in groups:
            ((heading, paths),) = group.items()
            links = [_link(index_path, path, read_page(path)) for path in paths]
            blocks += [f"## {heading}", "\n".join(links)]
        pages[index_path] = join_blocks(blocks)
    return pages


def _link(index_path: str, path: str, text: str) -> str:
    title = text.partition("\n")[0].removeprefix("# ")
    return f"- [{title}]({posixpath.relpath(path, posixpath.dirname(index_path))})"
