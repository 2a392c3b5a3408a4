"""Ranks, ties, seeds, the worst case, and the filtering and sorting of rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2

import bench
from bench import cli
from bench.analysis import statistics
from bench.storage import records


@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 50))
def test_are_tied_matches_mcnemars_test(first_only_count, second_only_count, both_count):
    first, second = (
        np.repeat(mask, [first_only_count, second_only_count, both_count]) for mask in ([1.0, 0, 1], [0, 1.0, 1])
    )
    statistic = max(0, abs(first_only_count - second_only_count) - 1) ** 2 / max(
        1, first_only_count + second_only_count
    )
    assert statistics.are_tied(first, second) == (chi2.sf(statistic, 1) > 0.05)


@given(st.lists(st.booleans(), min_size=1))
def test_pack_mask_round_trips(mask):
    assert records.unpack_mask(records.pack_mask(np.array(mask)), len(mask)).tolist() == mask


def test_run_sets_ranks_ties_and_worst_case_rate(stored):
    rows = bench.run(["pgd:steps=5", "bim:steps=5", "noise", "cw:steps=4"], "mnist", "standard", samples=100)
    assert (list(rows["rank"]), list(rows.tied)) == ([1, 1, 3, 1], [True, True, False, False])
    rows = bench.run(["fgsm", "fgsm:loss=cw", "noise"], "mnist", "standard", samples=200, eps=0.15)
    union = np.any([stored(row)["success"] for row in rows.itertuples()], axis=0)
    assert set(rows.worst_case_success_rate) == {100 * union.sum() / 200}
    assert union.mean() * 100 > rows.success_rate.max()


def test_leaderboard_reports_mean_and_std_over_seeds(command, run):
    rates = [run("noise", eps=0.5, seed=seed).success_rate for seed in range(3)]
    row = command("leaderboard --format csv").rows[0]
    assert float(row["seed_mean"]) == pytest.approx(np.mean(rates), abs=1e-3)
    assert float(row["seed_spread"]) == pytest.approx(np.std(rates, ddof=1), abs=1e-3)
    assert np.std(rates) > 0
    assert "noise (3 seeds)" in command("leaderboard").out


def test_leaderboard_filters_sorts_groups_and_builds_matrix(command, run, monkeypatch):
    long_spec = "pgd:steps=3,step_size=0.123,restarts=2,loss=cw,early_stop=false"
    rates = {
        (attack, name): run(attack, target=name)
        for attack in ("fgsm", "noise", long_spec)
        for name in ("standard", "robust")
    }

    def list_attacks(options):
        return [row["attack"] for row in command(f"leaderboard --format csv --target standard {options}").rows]

    assert list_attacks("--where access=none") == ["noise"]
    assert list_attacks("--attack noise --attack fgsm --where eps=3/10") == ["fgsm", "noise"]
    assert list_attacks("--sort forward-passes") == ["noise", "fgsm", "pgd"]
    assert command("leaderboard --target robust --group access").out.count(", access ") == 2
    assert "Did you mean 'access'?" in command("leaderboard --sort acess").err
    (line,) = [line for line in command("leaderboard --matrix").out.splitlines() if line.startswith("fgsm")]
    assert line.split()[1:] == [f"{rates['fgsm', name].success_rate:.2f}" for name in ("robust", "standard")]

    monkeypatch.setattr(cli, "_get_output_width", lambda: 80)
    narrow_output = command("leaderboard").out
    assert max(map(len, narrow_output.splitlines())) <= 80
    assert narrow_output.isascii()
    assert "\x1b" not in narrow_output
    assert all(f"{row.success_rate:.2f}" in narrow_output and row.run_id[:7] in narrow_output for row in rates.values())
