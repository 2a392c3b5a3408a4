"""Clean and robust accuracy, optimality, curves and filters, on stored runs whose per-image results are known."""

import json
import lzma
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench import cli
from bench.analysis import curves, selection
from bench.analysis.optimality import compute_optimality
from bench.analysis.statistics import compute_wilson_interval
from bench.reporting import charts
from bench.storage import arrays, run_directory, target_labels
from bench.storage.records import Record, pack_mask

FIXTURES = Path(__file__).parents[2] / "fixtures"
RESULTS = Path("results")


def store_run(label, predictions, *, clean=None, distances=None, target="a", targets=None, **overrides):
    """Store a run on images of class 0. `distances` makes it a minimum-distance run."""
    predictions, count = np.array(predictions), len(predictions)
    clean = np.zeros(count, int) if clean is None else np.array(clean)
    success = predictions != 0 if targets is None else predictions == targets
    median = None
    if distances is not None:
        success &= np.array(distances) <= overrides.get("eps", 0.1)
        median = float(np.median(distances)) if np.isfinite(np.median(distances)) else None
    fields = dict.fromkeys(["created", "settings", "backend", "family", "device"], "") | {
        "run_id": f"r{len(list(RESULTS.glob('runs/*'))):011}"[::-1],
        "dataset": "mnist",
        "target": target,
        "attack": label.partition(":")[0],
        "label": label,
        "access": "white-box",
        "threat": "linf",
        "eps": 0.1,
        "goal": "untargeted" if targets is None else "targeted",
        "samples": count,
        "seed": 0,
        "digests": {"target": target, "data": "1", "source": "2"},
        "versions": {},
        "fit": None,
        "successes": int(success.sum()),
        "violations": 0,
        "clean_errors": int((clean != 0).sum()),
        "median_distance": median,
        "forward_passes": 1234 * count,
        "backward_passes": 0,
        "attack_seconds": 1.26,
        "outcomes": pack_mask(success),
    }
    record = Record(**fields | overrides)
    run = run_directory.get_run_directory(RESULTS, record.run_id)
    run.path.mkdir(parents=True)
    run.write_record(record)
    values = [np.zeros(count, int), np.full(count, -1 if targets is None else targets), predictions, clean, success]
    values += [np.zeros(count, bool), np.zeros(count) if distances is None else np.array(distances)]
    arrays.write_arrays(run.arrays_path, dict(zip(arrays.OUTCOME_NAMES, values, strict=True)))
    return run


def build_predictions(start, stop, count=100):
    return [int(start <= index < stop) for index in range(count)]


def store_minimum_distance_run(label, distances, **overrides):
    clean = [int(distance == 0) for distance in distances]
    return store_run(label, np.isfinite(distances).astype(int), clean=clean, distances=distances, **overrides)


def test_corrected_clean_error_is_not_robust():
    store_run("noise", [0, 1, 1, 0, 0], clean=[1, 1, 0, 0, 0])
    row = bench.leaderboard().iloc[0]
    assert (row.clean_accuracy, row.robust_accuracy, row.success_rate) == (60, 40, 40)
    assert row.success_rate_on_correct == pytest.approx(100 / 3, abs=1e-4)
    assert (row.robust_ci_low, row.robust_ci_high) == compute_wilson_interval(2, 5)


def test_other_wrong_class_is_neither_robust_nor_a_targeted_success():
    store_run("pgd", [2, 1, 0, 0], targets=2)
    row = bench.leaderboard().iloc[0]
    assert (row.robust_accuracy, row.success_rate, row.success_rate_on_correct) == (50, 25, 25)


def test_run_without_arrays_has_only_the_columns_that_its_counts_determine():
    for targets in (2, None):
        store_run("pgd", [2, 1, 0, 0], clean=[0, 1, 0, 0], targets=targets).arrays_path.unlink()
    rows = bench.leaderboard().set_index("goal")
    assert (list(rows.clean_accuracy), rows.robust_accuracy["untargeted"]) == ([75, 75], 50)
    assert np.isnan([rows.robust_accuracy["targeted"], *rows.success_rate_on_correct]).all()


@pytest.mark.parametrize(
    ("version", "expected"),
    [(1, (100, 100, 0)), (2, (100, 100, 0)), (3, (100, 0, 100)), (4, (np.nan, np.nan, np.nan))],
)
def test_earlier_formats_have_the_accuracy_columns(version, expected):
    (directory,) = Path(shutil.copytree(FIXTURES / f"format-{version}/runs", RESULTS / "runs")).iterdir()
    for path in directory.glob("*.xz"):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
    row = bench.leaderboard().iloc[0]
    np.testing.assert_array_equal((row.clean_accuracy, row.robust_accuracy, row.success_rate_on_correct), expected)
    assert len(bench.load_examples(row.run_id)["images"]) == row.samples


def test_by_model_has_the_per_image_worst_case_and_paired_ties(command):
    for target, ranges in {"a": [(0, 20), (10, 40)], "b": [(0, 42), (0, 5)], "c": [(0, 48), (0, 0)]}.items():
        for label, (start, stop) in zip(("one", "two"), ranges, strict=True):
            store_run(label, build_predictions(start, stop), target=target)
    rows = bench.leaderboard(by="model")
    assert list(zip(rows.target, rows.robust_accuracy, rows["rank"], rows.tied, rows.best_attack, strict=True)) == [
        ("a", 60, 1, True, "two"),
        ("b", 58, 1, True, "one"),
        ("c", 52, 3, False, "one"),  # Its interval overlaps the others, but the paired test separates it.
    ]
    assert list(rows["robust_accuracy[two]"]) == [70, 95, 100]
    assert list(json.loads(command("leaderboard --by model --format json").out)[0]) == list(rows.columns)
    line = command("leaderboard --by model").out.splitlines()[3]
    assert " ".join(line.split()) == "1= a 100.00 (96.3-100.0) 80.00 (71.1-86.7) 70.00 (60.4-78.1) 60.00 (50.2-69.1)"


def test_by_model_separates_test_images_and_notes_a_missing_attack(command):
    store_run("one", [1, 0])
    store_run("two", [1, 0], target="b")
    store_run("one", [1, 0], digests={"target": "a", "data": "9", "source": "2"})
    text = command("leaderboard --by model").out
    assert (text.count("2 samples"), text.count("test images h9"), text.count("has not run on this model")) == (2, 1, 1)


@pytest.mark.parametrize(
    ("threshold", "warnings", "expected_status"),
    [
        ("60", (None, None, None), 0),
        ("60.01%", (None, None, None), 3),
        ("0", ("this rate is too low", None, None), 0),
        ("0", (None, "this rate is too low", None), 0),
        ("0", (None, "this rate is too low", "this rate is too low"), 3),
        ("0", (None, *["it is run on a copy of the target, so this is a white-box rate"] * 2), 0),
        ("101", (None, None, None), 2),
        ("nan", (None, None, None), 2),
        ("30,5", (None, None, None), 2),
    ],
)
def test_fail_under_checks_the_worst_case_and_the_best_attack(command, threshold, warnings, expected_status):
    for index, (start, stop) in enumerate([(0, 20), (10, 40), (10, 40)]):
        store_run(f"attack{index}", build_predictions(start, stop), warning=warnings[index])
    store_run("attack0", build_predictions(0, 0), target="b")
    outcome = command("leaderboard --fail-under", threshold)
    assert outcome.status == expected_status
    assert outcome.err.count("Failed: a on mnist") == outcome.err.count("Failed") == (expected_status == 3)


@pytest.mark.parametrize(
    "condition",
    [
        *("access=white", "access=white-box", "eps=8/255", "threat=linf 8/255", "attack=pgd:steps=3 max 9"),
        *("attack=pgd:steps=3", "success_rate=33.33", "robust=66.67", "robust=66.67%", "ci_low=6.1", "secs=1.3"),
        *("passes=1,234", "run=0000", "model=a", "rank=2", "tied=false"),
    ],
)
def test_where_accepts_displayed_names_and_values(condition):
    run = store_run("pgd:steps=3", [1, 0, 0], eps=8 / 255, max_passes=9)
    if condition.startswith(("rank", "tied")):
        shutil.rmtree(run.path)
        run = store_run("pgd", build_predictions(0, 10))
        for label in ("one", "two")[: 1 + condition.startswith("tied")]:
            store_run(label, build_predictions(0, 90))
    else:
        store_run("pgd", [1, 1, 1], target="b", access="scores", forward_passes=3, attack_seconds=9)
    assert list(bench.leaderboard(where=condition).run_id) == [run.path.name]


def test_where_does_not_round_to_fewer_digits_than_a_table():
    store_run("pgd", [1, 0, 0], eps=0.12)
    assert len(bench.leaderboard(where={"eps": [0.12], "target_class": None})) == 1
    for where in ("eps=0.1", "success=33"):
        with pytest.raises(bench.UsageError, match="among the stored runs"):
            bench.leaderboard(where=where)


def integrate_robust_accuracy(distances, limit):
    """Integrate by the midpoint rule, which is exact for integer distances."""
    return sum((distances > eps + 0.5).mean() for eps in range(int(limit)))


@given(st.lists(st.tuples(*[st.sampled_from([1, 2, 3, 5, 8, np.inf])] * 3), min_size=1), st.integers(0, 3))
def test_optimality_matches_its_definition_by_areas(image_distances, clean_error_count):
    distances = np.array([*image_distances, *[(0, 0, 0)] * clean_error_count], float).T
    best = distances.min(0)
    limit = best[np.isfinite(best)].max(initial=0)
    box_area = (best > 0).mean() * limit
    denominator = box_area - integrate_robust_accuracy(best, limit)
    expected = None
    if denominator > 1e-9:
        areas = [integrate_robust_accuracy(run_distances, limit) for run_distances in distances]
        expected = pytest.approx([100 * (box_area - area) / denominator for area in areas], abs=1e-3)
    assert compute_optimality(list(distances)) == expected


def test_leaderboard_scores_minimum_distance_runs_of_one_model_and_threat(command):
    store_minimum_distance_run("near", [0, 1, 2, 4, 4], threat="spatial", eps=1.5)
    assert "optimality" not in command("leaderboard").out
    store_minimum_distance_run("far", [0, 2, np.inf, np.inf, np.inf], threat="spatial", eps=3)  # It has no median.
    store_minimum_distance_run("other model", [0, 0.1, 0.1, 0.1, 0.1], threat="spatial", target="b")
    store_run("bounded", [1] * 5, threat="spatial")
    rows = bench.leaderboard().set_index("label")
    assert rows.optimality.dropna().to_dict() == {"near": 100, "far": 40}
    assert "optimality" in command("leaderboard").out


def test_minimum_distance_run_gives_the_whole_curve():
    store_minimum_distance_run("cw", [0, 0.05, 0.2, 0.2, np.inf])
    (row,) = selection.load_rows(RESULTS, [])
    curve = curves.compute_curve([row])
    assert (curve.epsilons, [rate for rate, *_ in curve.estimates]) == ([0, 0.05, 0.1, 0.2], [80, 60, 60, 20])
    assert row.robust_accuracy == 60
    (axes,) = charts.build_combined_figure([row]).axes
    assert axes.lines[0].get_drawstyle() == "steps-post"


def test_sweep_has_one_chart_with_a_line_a_band_and_a_stable_color_for_each_model(command):
    for offset, target in enumerate("cab"):
        for step in (1, 2):
            for label in ("one", "two", "three"):
                store_run(label, build_predictions(0, 10 * step + offset), target=target, eps=step / 255)
        target_labels.update_label(RESULTS, (target, f"h{target}"), None)

    def plot_lines(*conditions):
        (axes,) = charts.build_combined_figure(selection.load_rows(RESULTS, conditions)).axes
        assert len(axes.collections) == len(axes.lines)
        names = [text.get_text() for text in axes.get_legend().get_texts()]
        return {name: (line.get_color(), list(line.get_ydata())) for name, line in zip(names, axes.lines, strict=True)}

    lines = plot_lines()
    assert lines == {"a": ("C1", [100, 89, 79]), "b": ("C2", [100, 88, 78]), "c": ("C0", [100, 90, 80])}
    assert plot_lines("target=b", "attack=one") == {"b": lines["b"]}
    for options in ("", "--by model"):
        text = command(f"leaderboard {options}").out
        assert ("eps" in text.splitlines()[1].split(), "*" in text, "2/255" in text) == (True, False, True)


def test_bounded_table_leads_with_accuracies_and_has_no_valid_column(command):
    store_run("pgd", [1, 0, 0, 0])
    _, headers, _, cells, *_ = command("leaderboard").out.splitlines()
    assert headers.split()[3:8] == ["clean", "robust", "95%", "CI", "success"]
    assert (cells.split()[3:7], "valid" in headers) == (["100.00", "75.00", "30.1-95.4", "25.00"], False)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_wide_model_table_fits_the_page_and_the_terminal(command, monkeypatch):
    labels = [*(f"torchattacks/apgd:steps={count}" for count in range(9)), "run", "model", "hopskipjump:queries=1000"]
    for index, name in enumerate([r"50% & co_$\input#", "ℓ∞ ε=8 λ", "Wide ResNet 28-10, adversarially trained"]):  # noqa: RUF001
        for label in labels:
            store_run(label, build_predictions(0, index), target=str(index))
        target_labels.update_label(RESULTS, (str(index), f"h{index}"), name)
    assert command("leaderboard --by model --output table.tex").status == 0
    assert not any(word in Path("table.tex").read_text() for word in ("secs", "0000r"))
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    log = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True, input="").stdout
    assert "Output written" in log, log
    assert "Overfull" not in log, log
    monkeypatch.setattr(cli, "_get_output_width", lambda: 80)
    text = command("leaderboard --by model").out
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("98.00 (93.0-99.4)") == len(labels) + 1
