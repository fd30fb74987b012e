"""What an app may return when no setting names its score."""

from types import SimpleNamespace

import pytest

from budwood.integrations._hydra.job import _require_unnamed_score

SESSION = SimpleNamespace(step=0)


@pytest.mark.parametrize("returned", [None, {"loss": 0.5}])
def test_a_missing_score_points_to_the_setting_that_names_it(returned):
    _require_unnamed_score(SESSION, {"value": 0.5, "loss": 0.5}, ["value"])
    with pytest.raises(ValueError, match=r"name it with hydra\.sweeper\.metric"):
        _require_unnamed_score(SESSION, returned, ["value"])
