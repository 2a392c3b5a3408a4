"""Commas in `--eps`, and its agreement with a suite."""

from pathlib import Path

import pytest

from bench.evaluation.epsilons import split_eps
from bench.utils.errors import UsageError


@pytest.mark.parametrize(
    "text", ["0,3", "1,5", "1,5, 2,5", "1,5 2,5", "1,5;2,5", "1,5,2,5", "0,5/255", "1,5/255", "2,4,8/255", "0.5, 1,5"]
)
def test_possible_decimal_comma_is_rejected(text):
    with pytest.raises(UsageError, match="eps is ambiguous"):
        split_eps(text)


@pytest.mark.parametrize(
    "text",
    ["0.1,0.2", "0,0.1,0.2", "0, 1", "1, 2", "1,2,4", "4,2,1", "0.5,1,2", "1,1.5", "2/255,4/255", "2/255, 4/255"],
)
def test_unambiguous_list_is_split(text):
    assert split_eps(text) == text.split(",")


@pytest.mark.parametrize(
    ("suite_eps", "eps", "status"),
    [("0.3", "0.3", 0), ('"3/10"', "0.30", 0), ("[0.1, 0.3]", "0.3,0.1", 0), ("0.3", "0.2", 2), ("0.3", "0.2,0.3", 2)],
)
def test_suite_conflicts_only_with_different_eps(command, suite_eps, eps, status):
    Path("suite.toml").write_text(f'attack = "noise"\nnorm = "Linf"\neps = {suite_eps}\n')
    outcome = command(f"run --suite suite.toml --dataset mnist --target standard --samples 2 --norm linf --eps {eps}")
    assert outcome.status == status, outcome.err
