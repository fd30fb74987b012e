"""Small pieces of Markdown that both GitHub and MkDocs read in the same way."""

import re
from collections.abc import Iterable


def join_blocks(blocks: Iterable[str]) -> str:
    """Put a blank line between the blocks, and leave the empty blocks out."""
    return "\n\n".join(block for block in blocks if block)


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"


def one_line(text: str) -> str:
    return " ".join(text.split())


def anchor(heading: str) -> str:
    """Returns the name by which a link reaches a heading."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
