"""Loops that name only their model are exact when paused or killed, or Budwood names the cause."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.corpus import discovery
from tests.corpus.harness import Verdict

NOT_EXACT = {
    "loader_iterator_kept_across_steps": Verdict.NAMED,
    "endless_generator_of_batches": Verdict.NAMED,
    "lightgbm_updated_in_place": Verdict.NEEDLESSLY_WARNED,  # It is trained again from step 0.
}
VERDICTS = {
    name: NOT_EXACT.get(name, Verdict.EXACT)
    for path in discovery.CORPUS
    for name in discovery.loop_names(path)
}


@pytest.fixture(scope="module")
def judgements(request):
    """Judges the selected loops in one process, which imports their libraries once and forks."""
    command = [sys.executable, "-m", "tests.corpus", "--json"]
    for item in request.session.items:
        if getattr(item, "function", None) is test_a_loop_has_its_verdict:
            command += ["-k", item.callspec.params["name"]]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {line["name"]: line for line in map(json.loads, output.splitlines())}


@pytest.mark.slow_except(*list(VERDICTS)[::4], *NOT_EXACT)
@pytest.mark.parametrize("name", VERDICTS)
def test_a_loop_has_its_verdict(judgements, name):
    judgement = judgements[name]
    assert judgement["verdict"] == VERDICTS[name], "\n".join(judgement["evidence"])


def test_the_verdicts_keep_the_promise():
    counts = Counter(VERDICTS.values())
    assert NOT_EXACT.keys() <= VERDICTS.keys()
    assert len(VERDICTS) >= 42
    assert counts[Verdict.EXACT] >= 36
    assert counts[Verdict.NEEDLESSLY_WARNED] <= len(VERDICTS) / 10
    assert counts.keys() <= {Verdict.EXACT, Verdict.NAMED, Verdict.NEEDLESSLY_WARNED}
