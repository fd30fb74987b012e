"""Turning the docstrings of one function or class into Markdown."""

import re
from dataclasses import dataclass, field

import griffe

from manual.contents import Entry
from manual.markdown import fenced, join_blocks, one_line

_CODE_WIDTH = 80
_Kind = griffe.ParameterKind
_STARS = {_Kind.var_positional: "*", _Kind.var_keyword: "**"}


class MissingDescription(Exception):
    """A public name or an argument is not described in its docstring."""


@dataclass
class _Docstring:
    """The parts of a docstring in Google's style. A key may be several names, with commas."""

    paragraphs: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    args: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    raises: dict[str, str] = field(default_factory=dict)

    @property
    def argument_names(self) -> list[str]:
        return [name for names in self.args for name in names.split(", ")]


def _parse(item: griffe.Object) -> _Docstring:
    """Griffe's own parser of sections is not used, as it cannot read `low, high: The bounds`."""
    parsed = _Docstring()
    sections = {"Args:": parsed.args, "Attributes:": parsed.attributes, "Raises:": parsed.raises}
    for block in item.docstring.value.split("\n\n") if item.docstring else []:
        first_line, _, rest = block.partition("\n")
        if first_line in sections:
            for names, text in re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", rest, re.M):
                sections[first_line][names] = one_line(text)
        elif first_line.startswith(">>>"):
            parsed.examples.append(block)
        elif block:
            parsed.paragraphs.append(one_line(block))
    return parsed


def _find(package: griffe.Module, entry: Entry) -> griffe.Object:
    item = package[entry.import_path.removeprefix("budwood.")]
    return item.final_target if item.is_alias else item


def describe(package: griffe.Module, entry: Entry) -> str:
    """Returns the entry's section of a page."""
    item = _find(package, entry)
    blocks = [f"## `{entry.name}`", _body(package, item, entry)]
    if item.is_class:
        blocks += _members(package, item, entry)
    return join_blocks(blocks)


def _body(package: griffe.Module, item: griffe.Object, entry: Entry) -> str:
    docstring = _parse(item)
    if not docstring.paragraphs:
        raise MissingDescription(f"{entry.name} has no docstring")
    blocks = docstring.paragraphs
    if entry.constructor:
        parameters = [each for each in item.parameters if each.name not in ("self", "cls")]
        blocks = [
            fenced("py", _signature(entry.name, parameters)),
            *docstring.paragraphs,
            _arguments(docstring, entry, parameters),
            _shared_arguments(package, docstring, entry, parameters),
        ]
    if docstring.raises:
        errors = [f"- `bw.{name}`: {text}" for name, text in docstring.raises.items()]
        blocks += ["**Raises**", "\n".join(errors)]
    if entry.examples:
        blocks += [fenced("pycon", example) for example in docstring.examples]
    return join_blocks(blocks)


def _with_default(parameter: griffe.Parameter) -> str:
    """Returns text such as `lr=0.1` or `**options`."""
    if parameter.kind in _STARS:
        return _STARS[parameter.kind] + parameter.name
    if parameter.default is None:
        return parameter.name
    default = str(parameter.default)
    if default.startswith("_"):
        default = "..."  # A private constant stands for a value that depends on the run.
    return parameter.name + "=" + default.replace("'", '"')


def _signature(name: str, parameters: list[griffe.Parameter]) -> str:
    """The annotations are left out, as many of them are private aliases."""
    words = [_with_default(parameter) for parameter in parameters]
    kinds = [parameter.kind for parameter in parameters]
    if _Kind.keyword_only in kinds and _Kind.var_positional not in kinds:
        words.insert(kinds.index(_Kind.keyword_only), "*")
    if _Kind.positional_only in kinds:
        words.insert(kinds.count(_Kind.positional_only), "/")
    lines = [f"{name}({', '.join(words)})"]
    if len(lines[0]) > _CODE_WIDTH:
        lines = [f"{name}(", "   "]
        for word in words:
            if len(f"{lines[-1]} {word},") > _CODE_WIDTH:
                lines.append("   ")
            lines[-1] += f" {word},"
        lines.append(")")
    return "\n".join(lines)


def _arguments(docstring: _Docstring, entry: Entry, parameters: list[griffe.Parameter]) -> str:
    by_name = {parameter.name: parameter for parameter in parameters}
    if unknown := {*docstring.argument_names, *entry.links} - by_name.keys():
        raise ValueError(f"{entry.name} has no argument {', '.join(sorted(unknown))}")
    lines = []
    for key, text in docstring.args.items():
        names = key.split(", ")
        label = ", ".join(f"`{_with_default(by_name[name])}`" for name in names)
        link = f" See {entry.links[names[0]]}." if names[0] in entry.links else ""
        lines.append(f"- **{label}**: {text}{link}")
    return join_blocks(["**Arguments**", "\n".join(lines)]) if lines else ""


def _shared_arguments(
    package: griffe.Module, docstring: _Docstring, entry: Entry, parameters: list[griffe.Parameter]
) -> str:
    """Returns a sentence on the arguments that another entry describes. Raises if any is left."""
    described = docstring.argument_names
    if not described:
        # A short docstring may describe its arguments in its sentences, in code font.
        described = re.findall(r"`(\w+)(?:=[^`]*)?`", " ".join(docstring.paragraphs))
    left = [parameter.name for parameter in parameters if parameter.name not in described]
    if not left:
        return ""
    described_elsewhere = []
    if entry.arguments_of:
        described_elsewhere = _parse(_find(package, Entry(entry.arguments_of))).argument_names
    for name in left:
        if name not in described_elsewhere:
            raise MissingDescription(f"the docstring of {entry.name} does not describe `{name}`")
    names = ", ".join(f"`{name}`" for name in left)
    return f"The other arguments mean the same as in `{entry.arguments_of}`: {names}."


def _members(package: griffe.Module, item: griffe.Object, entry: Entry) -> list[str]:
    """Returns a list of a class's attributes, followed by a section for each method."""
    names = entry.members
    if names is None:
        names = [name for name in item.members if not name.startswith("_")]
    in_class_docstring = _parse(item).attributes
    attributes = []
    methods = []
    for name in names:
        if name in entry.hidden:
            continue
        label = f"{item.name}.{name}"
        if name in item.functions:
            methods += [f"### `{label}`", _body(package, item[name], Entry(label))]
        elif text := in_class_docstring.get(name) or " ".join(_parse(item[name]).paragraphs):
            attributes.append(f"- **`{name}`**: {text}")
        else:
            raise MissingDescription(f"{label} has no docstring")
    if attributes:
        return ["**Attributes**", "\n".join(attributes), *methods]
    return methods
