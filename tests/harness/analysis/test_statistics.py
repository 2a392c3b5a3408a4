import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from bench.analysis.statistics import compute_wilson_interval


@given(st.integers(1, 100_000), st.floats(0, 1))
def test_wilson_interval_matches_scipy(trials, fraction):
    successes = round(trials * fraction)
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, trials) == pytest.approx(
        (100 * expected.low, 100 * expected.high), abs=1e-4
    )
