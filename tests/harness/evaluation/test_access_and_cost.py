"""Access levels, pass limits and lists of eps."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.models.query_counter import QueryCounter
from bench.plugins import specs


@pytest.mark.parametrize(
    ("access_level", "expected_message"),
    [("scores", "the target's gradient"), ("decisions", "gradient"), ("none", "cannot query")],
)
def test_black_box_attack_cannot_compute_gradient(run, access_level, expected_message):
    class GradientAttack(bench.Attack):
        access = access_level

        def run(self, model, batch):
            return bench.kit.run_pgd(model, batch, steps=1, step_size=batch.eps)

    with pytest.raises(bench.BenchError, match=expected_message):
        run(GradientAttack)


def test_decision_access_returns_only_predicted_class():
    logits = torch.randn(20, 10)
    output = QueryCounter(logits.device).wrap_model(lambda images: images, "decisions")(logits)
    assert torch.equal(output, torch.eye(10)[logits.argmax(1)])


@pytest.mark.parametrize("attack", ["pgd:early_stop=false", "foolbox/pgd", "triage", "square", "cw"])
def test_max_passes_is_enforced_and_keeps_successful_queries(run, attack):
    row = run(attack, max_passes=60, samples=30, eps=3 if attack == "cw" else 0.3)
    assert row.forward_passes + row.backward_passes <= 60 * 30
    assert (row.max_passes, row.violations) == (60, 0)
    assert row.success_rate >= 20


def test_unreached_max_passes_changes_no_image(run, stored):
    limited, unlimited = run("pgd:steps=5", max_passes=1000), run("pgd:steps=5")
    assert limited.run_id != unlimited.run_id
    assert np.array_equal(stored(limited)["images"], stored(unlimited)["images"])


def test_attack_cannot_catch_budget_exception(run):
    class RetryingAttack(bench.Attack):
        def run(self, model, batch):
            while True:
                try:
                    model(batch.images)
                except Exception:
                    continue

    assert run(RetryingAttack, max_passes=7).forward_passes == 7 * 40


BATCH_SIZES = []


@dataclass(frozen=True)
class InvertingAttack(bench.Attack):
    threats, minimises = ("l2",), True

    def run(self, model, batch):
        BATCH_SIZES.append(len(batch))
        return 1 - batch.images


def test_minimum_distance_attack_runs_once_and_is_rescored_at_each_eps(stored):
    rows = bench.run(InvertingAttack(), "mnist", "standard", samples=300, eps="26.5, 0.5, 27")
    assert (BATCH_SIZES, list(rows.eps)) == ([250, 50], [0.5, 26.5, 27])
    distance = stored(rows.iloc[0])["distance"]
    assert list(rows.success_rate) == pytest.approx([100 * np.mean(distance <= eps) for eps in rows.eps], abs=1e-3)
    assert rows.success_rate.nunique() == 3


@pytest.mark.parametrize("eps_arguments", [["0.1,0.2"], ["0.2, 0.1,"], ["0.1", "--eps", "1/5"]])
def test_eps_list_gives_same_runs_as_single_values(command, run, eps_arguments):
    rows = command(
        "run --attack fgsm --dataset mnist --target standard --samples 40 --format csv --eps", *eps_arguments
    ).rows
    assert [row["run_id"] for row in rows] == [run("fgsm", eps=eps).run_id for eps in (0.1, 0.2)]


def test_eps_curve_includes_unrestricted_attack(command):
    out = command("run --attack fgsm --attack adaptive-gan --targeted --eps 0.1,0.2 --dataset mnist --samples 20").out
    curve = out.partition("by eps, linf, targeted")[2]
    assert all(words in " ".join(curve.split()) for words in ("judged", "fgsm 0.1", "fgsm 0.2", "adaptive-gan"))


@given(st.text("ab=:,[]", max_size=12).filter(lambda text: text.count("[") == text.count("]") == 0 and text))
def test_bracketed_spec_value_round_trips(value):
    settings = {"inner": value, "after": "1"}
    assert specs.parse_spec(specs.format_spec("outer", settings)).settings == settings
