"""A range error names the parameter, the expectation and the value."""

import math

import pytest

from bench.utils.errors import UsageError, check_range


@pytest.mark.parametrize("value", [None, 0.5, 1])
def test_check_range_accepts_none_and_an_inclusive_bound(value):
    check_range("area", value, above=0, at_most=1)


@pytest.mark.parametrize("value", [0, 1.5, math.nan])
def test_check_range_rejects_an_exclusive_bound_and_nan(value):
    with pytest.raises(UsageError, match=f"^area must be > 0 and <= 1, got {value}; it is a fraction$"):
        check_range("area", value, above=0, at_most=1, hint="it is a fraction")
