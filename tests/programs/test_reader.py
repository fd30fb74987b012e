"""Which lines give values, and which lines get a warning."""

from types import SimpleNamespace

import pytest
from tqdm import tqdm

from budwood.programs.output import compile_patterns
from budwood.programs.reader import LineReader
from budwood.programs.sources import Source

BAR = "\r" + tqdm.format_meter(3, 10, 1.0, postfix="loss=0.9")


def read(*lines, pattern=None, is_stderr=True):
    """Returns the values with their sources, and the warnings."""
    warnings = []
    goal = SimpleNamespace(metrics=["loss"])
    session = SimpleNamespace(job=SimpleNamespace(goal=goal), warn=warnings.append)
    reader = LineReader(session, compile_patterns([pattern] if pattern else []), chosen=None)
    found = [each for line in lines for each in reader.read(line, is_stderr)]
    reader.warn_of_mixed_lines(Source.STDERR)
    return found, warnings


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "INFO:root:",
        "2025-01-01 10:00:00,123 - train - INFO - ",
        "[2025-01-01 10:00:00,123][__main__][INFO] - ",
        "[2025-01-01] {train.py:12} INFO - it's ",
        "\x1b[32m10:00:00\x1b[0m | \x1b[1mINFO\x1b[0m | __main__:<module>:3 - ",
        BAR,
        BAR + "\r      \r",
    ],
)
def test_a_logged_result_is_found_behind_its_prefix(prefix):
    expected = ([(Source.STDERR, {"loss": 0.25})], [])
    assert read(prefix + "{'loss': np.float64(0.25)}\x1b[0m") == expected
    assert read(prefix + "loss=0.25", pattern=r"loss=(\S+)") == expected


@pytest.mark.parametrize(
    "line",
    [
        "OrderedDict([('loss', 0.25), ('val', OrderedDict([('size', 3)]))])",
        "OrderedDict({'loss': 0.25, 'val': OrderedDict({'size': 3})})",
        "defaultdict(None, {'loss': 0.25, 'val': defaultdict(<class 'int'>, {'size': 3})})",
    ],
)
def test_the_dicts_of_collections_are_read_as_any_python_shows_them(line):
    assert read(line) == ([(Source.STDERR, {"loss": 0.25, "val": {"size": 3}})], [])


def test_a_progress_bar_is_a_source_of_its_own():
    assert read(BAR, pattern=r"loss=(\S+)") == ([(Source.PROGRESS_BAR, {"loss": 0.9})], [])


@pytest.mark.parametrize("is_stderr", [False, True])
@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("{'loss': tensor([0.1, 0.2])}", None),
        ("{'loss': [0.1]}", None),
        ("{'loss': 0.1, 'matrix': array([[1, 2],", None),
        ('  "loss": 0.1,', None),
        ("{loss: 0.1}", None),
        ("OrderedDict([('loss', 0.1),", None),
        ("train {'loss': 0.1} val {'loss': 0.2}", None),
        ("loss: tensor([0.1, 0.2])", r"loss: (\S+)"),
        ("loss: tensor([0.1, 0.2])", r"loss: ([\d.]+)"),
        ("loss: nan", r"loss: ([\d.]+)"),
        ("loss: 0,25", r"loss: (\S+)"),
    ],
)
def test_a_result_that_cannot_be_read_gets_one_warning(line, pattern, is_stderr):
    found, (warning,) = read(line, line, pattern=pattern, is_stderr=is_stderr)
    assert "'loss' cannot be read" in warning
    assert not any(isinstance(values.get("loss"), float) for _, values in found)


def test_other_lines_get_no_warning():
    assert read("the loss is falling", "{'train': {'loss': 1}}", "{'val_loss': x}")[1] == []


def test_results_behind_different_words_get_a_warning():
    assert read("epoch 9: {'loss': 1}", "epoch 10: {'loss': 1}")[1] == []
    (warning,) = read("train: {'loss': 1}", "val: {'loss': 2}")[1]
    assert "'train:' and like 'val:'" in warning
