"""Repetition cannot raise `distinct_valid_rate`, and every table of generators shows it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench import diversity
from bench.analysis import selection
from bench.analysis.rows import COLUMNS, build_row
from bench.reporting import charts, formats, matrices, run_figures, tables
from bench.storage import run_directory
from bench.targets.classifiers.bundled import mnist_standard
from bench.targets.judges import networks

FORMAT_4_RUNS = Path(__file__).parents[1] / "fixtures" / "format-4" / "runs"


@dataclass(frozen=True)
class RepeatPerPair(bench.Attack):
    """Returns one adversarial test image for each pair of source and target class."""

    threats = ("unrestricted",)
    goals = ("targeted",)

    def fit(self, model, context):
        test = context.dataset.load("test")
        images = torch.cat([test.take((test.labels == label).nonzero()[:10, 0])[0] for label in range(10)])
        targets = torch.arange(10).repeat(10)
        for _ in range(40):
            logits = model(images.requires_grad_())
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            (gradient,) = torch.autograd.grad(losses[losses > 0.6].sum(), images)
            images = (images.detach() - 0.2 * torch.nn.functional.normalize(gradient, dim=(1, 2, 3))).clamp(0, 1)
        return {"images": images}

    def run(self, model, batch):
        return batch.state["images"][10 * batch.labels + batch.targets]


@dataclass(frozen=True)
class RealImages(bench.Attack):
    """Returns random test images of the source class, or of the next class if `is_mislabeled`."""

    threats = ("unrestricted",)
    goals = ("untargeted",)

    is_mislabeled: bool = False

    def run(self, model, batch):
        test = batch.dataset.load("test")
        labels = (batch.labels + self.is_mislabeled) % 10
        return test.take(torch.tensor([np.random.choice(np.flatnonzero(test.labels == label)) for label in labels]))[0]


def build_inaccurate_classifier():
    """Return the standard target with classes 4 to 9 permuted, so that about 60% of real images are successes."""
    permutation = torch.nn.Linear(10, 10, bias=False)
    permutation.weight.data = torch.eye(10)[[0, 1, 2, 3, 5, 6, 7, 8, 9, 4]]
    return torch.nn.Sequential(mnist_standard(), permutation).eval()


def test_repeating_one_image_per_pair_scores_at_most_9_percent(run, command):
    row = run(RepeatPerPair(), samples=1000)
    assert row.valid_success_rate > 50
    assert 4 < row.distinct_valid_rate <= 9
    assert COLUMNS.index("distinct_valid_rate") == COLUMNS.index("published_success_rate") + 1
    (json_row,) = json.loads(
        command(f"leaderboard --format json --where distinct_valid_rate={row.distinct_valid_rate}").out
    )
    assert json_row["distinct_valid_rate"] == row.distinct_valid_rate
    expected = f"{row.valid_success_rate:.2f} {row.distinct_valid_rate:.2f}"
    assert expected in " ".join(command("verify", row.run_id).out.split())
    figure = run_figures.build_run_figure(run_directory.find_run(Path("results"), row.run_id), None, pairs=True)
    assert f"distinct {row.distinct_valid_rate:.2f}%" in figure.get_suptitle()


def test_real_images_score_near_their_valid_rate_under_each_threat_model(run):
    target = build_inaccurate_classifier()
    bounded = run("noise", target=target, eps=0, samples=1000)
    assert bounded.valid_success_rate > 50
    assert bounded.valid_success_rate - 3 < bounded.distinct_valid_rate <= bounded.valid_success_rate
    generated = run(RealImages(), target=target, samples=1000)
    assert generated.valid_success_rate > 50
    # Sampling 1,000 of 10,000 images with replacement repeats about 5% of them.
    assert generated.valid_success_rate - 6 < generated.distinct_valid_rate <= generated.valid_success_rate


def test_only_an_unrestricted_run_needs_the_judges_acceptance(run, monkeypatch):
    rejecting_judge = networks.mnist_panel()
    rejecting_judge.calibration.gate.fill_(1)
    monkeypatch.setattr(networks, "mnist_panel", lambda: rejecting_judge)
    generated = run(RealImages(is_mislabeled=True), samples=1000)
    assert generated.success_rate > 90
    assert generated.distinct_valid_rate == 0
    bounded = run("fgsm", samples=1000)
    assert bounded.judged_success_rate == 0
    assert bounded.distinct_valid_rate > 20


def test_the_rate_is_empty_without_1000_images_or_a_reference(run, monkeypatch):
    assert np.isnan(run("noise", samples=999).distinct_valid_rate)
    monkeypatch.delattr(networks.ThresholdJudge, "reference")
    assert np.isnan(run("noise", samples=1000).distinct_valid_rate)


@pytest.mark.parametrize("version", [1, 4])
def test_reuse_adds_the_rate_to_an_earlier_judge_result(run, caplog, version):
    expected = run("fgsm", samples=1100)
    path = Path("results/runs", expected.run_id, "record.json")
    content = json.loads(path.read_text()) | {"format": version}
    if version == 1:
        del content["verdicts"]["panel"]["diversity"]
    else:
        del content["verdicts"]["panel"]["diversity"]["distinct_valid_rate"]
        content["verdicts"]["panel"]["diversity"]["training_distance"] = expected["training_distance"] = 4.5
    path.write_text(json.dumps(content))
    assert run("fgsm", samples=1100).equals(expected)
    assert "reusing the finished run" in caplog.text
    assert json.loads(path.read_text())["format"] == 5
    modified_time = path.stat().st_mtime_ns
    run("fgsm", samples=1100)
    assert path.stat().st_mtime_ns == modified_time


@st.composite
def draw_features(draw):
    """Return clustered features, their validity mask, and real features."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    is_valid = torch.tensor(draw(st.lists(st.booleans(), min_size=1, max_size=60)))
    centers = torch.randn(draw(st.integers(1, 30)), 4, generator=generator)
    features = centers[torch.randint(len(centers), is_valid.shape, generator=generator)]
    features += draw(st.sampled_from([0, 0.05, 0.3])) * torch.randn(features.shape, generator=generator)
    return features, is_valid, torch.randn(200, 4, generator=generator)


def count_distinct(features, is_valid, real):
    return round(diversity.compute_distinct_valid_rate(features, is_valid, real) * len(features) / 100)


@given(draw_features())
def test_the_count_is_at_most_the_valid_count_and_positive_if_any_is_valid(case):
    _, is_valid, _ = case
    assert int(is_valid.any()) <= count_distinct(*case) <= int(is_valid.sum())


@given(draw_features(), st.data())
def test_appending_duplicates_leaves_the_count_unchanged(case, choices):
    features, is_valid, real = case
    indices = [*range(len(features)), *choices.draw(st.lists(st.integers(0, len(features) - 1)))]
    assert count_distinct(features[indices], is_valid[indices], real) == count_distinct(*case)


@given(draw_features())
def test_invalid_images_exclude_no_valid_image(case):
    features, is_valid, real = case
    prefixed_mask = torch.cat([torch.zeros_like(is_valid), is_valid])
    assert count_distinct(features.repeat(2, 1), prefixed_mask, real) == count_distinct(*case)


@given(draw_features())
def test_all_images_count_exactly_when_there_are_no_near_duplicates(case):
    features, _, real = case
    features = torch.cat([features, torch.full((1, 4), 100)])
    rate = diversity.compute_distinct_valid_rate(features, torch.ones(len(features), dtype=torch.bool), real)
    assert (rate == 100) == (diversity.compute_near_duplicate_rate(features, real) == 0)


def test_the_threshold_is_inclusive_and_only_counted_images_exclude_others():
    real = torch.arange(100.0)[:, None]  # The threshold is 1.
    assert count_distinct(torch.tensor([[0.0], [1.0], [2.0]]), torch.ones(3, dtype=torch.bool), real) == 2


@pytest.fixture
def rows():
    """Two seeds of a generator, a second generator, and a bounded attack at two epsilons."""
    (directory,) = FORMAT_4_RUNS.iterdir()
    base = replace(
        build_row(run_directory.RunDirectory(directory).read_record(), "panel"),
        valid_success_rate=77,
        judged_success_rate=77,
    )
    bounded = replace(base, attack="pgd", label="pgd", threat="linf", distinct_valid_rate=55)
    return [
        replace(base, distinct_valid_rate=8),
        replace(base, distinct_valid_rate=9, seed=1),
        replace(base, attack="other", label="other", distinct_valid_rate=30),
        replace(bounded, eps=0.1),
        replace(bounded, eps=0.2),
    ]


def test_every_table_of_generators_has_the_seed_mean_and_the_footnote(rows):
    leaderboard, curves, diversity_table = tables.build_leaderboards(rows)
    for table, previous_header in ((leaderboard, "valid"), (curves, "judged"), (diversity_table, "attack")):
        index = table.headers.index("distinct")
        assert table.headers[index - 1] == previous_header
        assert {"8.50", "30.00"} <= {cells[index] for section in table.sections for cells in section}
        assert tables.DISTINCT_FOOTNOTE in table.footnotes
    (matrix,) = matrices.build_matrices(rows[:2])
    assert matrix.sections[0][0][1] == "77.00 / 8.50"
    assert tables.DISTINCT_FOOTNOTE in matrix.footnotes
    assert "| 77.00 | 8.50 |" in formats.format_markdown([leaderboard])
    assert "77.00 & 8.50" in formats.format_latex([leaderboard])
    for chart_rows in (rows, rows[:3]):  # The curves, and the cost chart.
        figure = charts.build_combined_figure(chart_rows)
        legends = [text.get_text() for axes in figure.axes for text in axes.get_legend().get_texts()]
        assert sum(label.endswith("distinct 8.50%") for label in legends) == 1


def test_tables_without_a_generator_omit_the_column(rows):
    assert "distinct" not in formats.format_text(
        [*tables.build_leaderboards(rows[3:]), *matrices.build_matrices(rows[3:])], 200
    )


def test_sorting_is_descending_with_empty_values_last(rows):
    sorted_rows = selection.sort_rows(
        [replace(rows[0], distinct_valid_rate=None), *rows[:3]], "distinct-valid-rate", None
    )
    assert [row.distinct_valid_rate for row in sorted_rows] == [30, 9, 8, None]


def test_a_text_table_omits_access_to_fit_80_columns(rows):
    rows = [replace(row, success_rate=100, forward_passes=10**7, attack_seconds=123.4) for row in rows]
    narrow, wide = (formats.format_text(tables.build_leaderboards(rows), width) for width in (80, 120))
    assert max(map(len, narrow.splitlines())) <= 80
    assert re.search(r"77\.00 +8\.50", narrow)
    assert "A wider terminal adds: access" in narrow
    assert re.search("eps +access", wide)


def test_a_titled_suite_and_the_report_show_the_column(command):
    Path("suite.toml").write_text('[[row]]\nattack = "adaptive-gan:steps=0"\ntitle = "Generator"\npublished = 64.2\n')
    markdown = command("run --dataset mnist --samples 1000 --suite suite.toml --format markdown").out
    (row,) = command("leaderboard --format csv").rows
    valid, distinct = (f"{float(row[name]):.2f}" for name in ("valid_success_rate", "distinct_valid_rate"))
    assert "| valid | distinct | published |" in markdown
    assert f"| {valid} | {distinct} | 64.20 |" in markdown
    html = command("leaderboard --format html").out
    assert f'>{valid}</td><td class="number">{distinct}<' in html
    assert all(tables.DISTINCT_FOOTNOTE in text for text in (markdown, html))
