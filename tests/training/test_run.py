import math

import pytest

from photograft.errors import UsageError
from photograft.training.run import Budget


@pytest.mark.parametrize(
    ("time", "seconds"),
    [(None, 300), ("90s", 90), ("5m", 300), ("2h", 7200), (" 1.5 M", 90), ("45", 45), (7, 7)],
)
def test_budget_parses_durations(time, seconds):
    assert Budget.from_options(time, None) == Budget(seconds=seconds, steps=math.inf)


def test_step_budget_has_no_time_limit():
    assert Budget.from_options(None, 12) == Budget(seconds=math.inf, steps=12)


@pytest.mark.parametrize(
    ("time", "steps"), [("5m", 3), ("soon", None), ("0s", None), ("-1m", None), (math.nan, None), (None, 0)]
)
def test_budget_rejects_invalid_limits(time, steps):
    with pytest.raises(UsageError):
        Budget.from_options(time, steps)
