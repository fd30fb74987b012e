"""The table of contents of the generated reference, as `contents.toml` gives it."""

import tomllib
from pathlib import Path

import msgspec


class Entry(msgspec.Struct, forbid_unknown_fields=True):
    """One function or class of the reference."""

    name: str
    """The name as users write it, such as `bw.tune`."""
    path: str = ""
    """Where a class is defined, if users cannot import it by `name`."""
    constructor: bool = True
    """This is False for a class whose instances only Budwood makes."""
    members: list[str] | None = None
    """The methods and attributes to show. By default, all with no underscore in front are shown."""
    hidden: list[str] = []
    """Members that are left out, because only Budwood's own code uses them."""
    examples: bool = True
    """This is False if the docstring's examples use members that are not public."""
    arguments_of: str = ""
    """The entry that describes the arguments which this entry's docstring leaves out."""
    links: dict[str, str] = {}
    """For an argument, a Markdown link to the page that says more about that argument."""

    @property
    def import_path(self) -> str:
        if self.name.startswith("bw."):
            return self.name.replace("bw.", "budwood.", 1)
        return self.path or self.name


class Page(msgspec.Struct, forbid_unknown_fields=True):
    """One generated page."""

    title: str
    introduction: str
    entries: list[Entry]


def read_contents() -> dict[str, Page]:
    """Returns the pages by their file names."""
    text = Path(__file__).with_name("contents.toml").read_text(encoding="utf-8")
    pages = msgspec.convert(tomllib.loads(text), dict[str, Page])
    return {f"{name}.md": page for name, page in pages.items()}
