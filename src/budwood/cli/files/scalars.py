"""Which unquoted words are numbers, booleans or null, in a YAML file and in `--param` alike.

The values end up on a program's command line, so a word becomes a number only if nothing else can
be meant. No schema of YAML does that: YAML 1.1 reads `no` as false and `1e-3` as text, and both
versions read `007` as 7 and `0x10` as 16. So PyYAML is given a schema of Budwood's own.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

TAG_PREFIX = "tag:yaml.org,2002:"
TEXT_TAG = TAG_PREFIX + "str"
MERGE_TAG = TAG_PREFIX + "merge"

_SCHEMA = {
    "int": r"[-+]?(0|[1-9]\d*(_\d+)*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+)|-?\.inf",
    "bool": r"true|false",
    "null": r"null|~|",
    "merge": r"<<",
}


class SchemaLoader(yaml.SafeLoader):
    """A YAML loader that gives scalars their types by Budwood's schema."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 - This drops those of YAML 1.1.


for _type, _pattern in _SCHEMA.items():
    _whole_word = re.compile(rf"({_pattern})\Z", re.ASCII | re.IGNORECASE)
    SchemaLoader.add_implicit_resolver(TAG_PREFIX + _type, _whole_word, None)


def parse_scalar(word: str) -> Any:
    """Returns the value of a word that stands without quotes.

    >>> [parse_scalar(word) for word in ["1e-3", "no", "TRUE", "007", "-2"]]
    [0.001, 'no', True, '007', -2]
    """
    loader = SchemaLoader("")
    unquoted = (True, False)  # This is how PyYAML marks a scalar with no quotes and no tag.
    tag = loader.resolve(yaml.ScalarNode, word, unquoted)  # type: ignore[no-untyped-call]
    if tag == MERGE_TAG:  # "<<" has its meaning only as a key.
        return word
    return loader.construct_object(yaml.ScalarNode(tag, word))
