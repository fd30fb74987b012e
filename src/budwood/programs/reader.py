"""Finding a program's metrics in the lines of its two streams."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from budwood.errors import RemoteError
from budwood.programs import advice, output
from budwood.programs.sources import Source
from budwood.trial.metrics import NO_OBJECTIVE
from budwood.trial.session import Session


class LineReader:
    """Gives the values in each line, and warns of a line that only looks like a result."""

    def __init__(
        self, session: Session, patterns: Sequence[re.Pattern[str]], chosen: Source | None
    ) -> None:
        """`chosen` is the source that `--results-from` names."""
        self._session = session
        self._patterns = patterns
        self._chosen = chosen
        self._goal_names = session.job.goal.metrics
        self._objective = next(iter(self._goal_names), NO_OBJECTIVE)
        self._prefixes: dict[Source, list[str]] = {}
        """The first two forms of the text in front of a dict that holds the objective."""
        self.first_problem: str | None = None
        """Why the first line that was left out could not be read."""

    def read(self, line: str, is_stderr: bool) -> Iterator[tuple[Source, dict[str, Any]]]:
        """Yield the values in a line, with the source that they belong to."""
        source = Source.STDERR if is_stderr else Source.STDOUT_WITH_TEXT
        if self._chosen not in (None, source):
            return
        line = output.visible_text(line)
        plain: dict[str, Any] = {}
        if self._chosen is None and not is_stderr:
            plain = self._read_plain(line)
            if plain:
                yield Source.STDOUT, plain
            if self._objective in plain and self._first_unreadable(line, plain) is None:
                return

        bar, message = output.split_progress_bar(line)
        text = message or bar
        if not message:
            source = Source.PROGRESS_BAR
        try:
            values = self._read_among_text(text, source)
        except output.FoundTwice as error:
            if source is self._chosen:
                raise RemoteError(advice.found_twice(error.name, text), None) from None
            self._warn(advice.found_twice(error.name, text))
            return
        if name := self._first_unreadable(text, values):
            self._warn(advice.unreadable(name, text))
        if values and values != plain:
            yield source, values

    def warn_of_mixed_lines(self, source: Source) -> None:
        """Warn if a source's results came after different texts, such as "train" and "val"."""
        prefixes = self._prefixes.get(source, [])
        if len(prefixes) > 1:
            self._session.warn(advice.several_prefixes(self._objective, prefixes))

    def _read_plain(self, line: str) -> dict[str, Any]:
        """Returns the values that are results beyond doubt, and that therefore count at once."""
        if not self._patterns:
            return output.parse_object(line)
        try:
            return output.match_patterns(line, self._patterns, self._objective)
        except output.FoundTwice as error:
            raise RemoteError(advice.found_twice(error.name, line), None) from None

    def _read_among_text(self, line: str, source: Source) -> dict[str, Any]:
        if self._patterns:
            values = output.match_patterns(line, self._patterns, self._objective)
            return {name: output.without_closing_brackets(each) for name, each in values.items()}
        prefix, values = output.find_object(line)
        if self._objective in values:
            prefixes = self._prefixes.setdefault(source, [])
            if len(prefixes) < 2 and advice.form_of(prefix) not in prefixes:
                prefixes.append(advice.form_of(prefix))
        return values

    def _first_unreadable(self, line: str, values: dict[str, Any]) -> str | None:
        """Returns a metric of the goal that the line seems to give, but not as a number."""
        for name in self._goal_names:
            if name in values:
                number = output.to_number(values[name])
                if number is not None and not isinstance(number, int | float):
                    return name
            elif self._patterns:
                if output.would_match(line, self._patterns, name, self._objective):
                    return name
            elif output.names_a_key(line, name) and not output.has_nested_key(values, name):
                return name
        return None

    def _warn(self, problem: str) -> None:
        if self.first_problem is None:
            self.first_problem = problem
            self._session.warn(problem)
