"""Formats the cells and footnotes that several tables share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from bench.analysis.models import Estimate, estimate_rate, estimate_robust_accuracy
from bench.analysis.ranking import compute_mean
from bench.analysis.rows import ACCESS_LABELS, Row
from bench.plugins.specs import format_number
from bench.reporting.labels import format_bound, format_goal, replace_control_characters

PASSES_FOOTNOTE = "passes: through the target, per image."
VALID_FOOTNOTE = "valid: a generated image counts only if the judge predicts its source class."
DISTINCT_FOOTNOTE = "distinct: valid and no near-duplicate, in % of the first 1,000 images."
INTERVAL_HEADER = "95% CI"

SeedGroup = Sequence[Row]
"""Rows that differ only in their seed, and are displayed as one."""


def has_generator(rows: Iterable[Row]) -> bool:
    """Return whether any of `rows` is unrestricted."""
    return any(row.is_unrestricted for row in rows)


def has_robust_interval(rows: Iterable[Row]) -> bool:
    """Return whether the interval in a table of `rows` is that of robust accuracy, and not of the success rate."""
    return all(not row.is_unrestricted and row.goal == "untargeted" for row in rows)


def format_cell(value: float | None, format_spec: str = ".2f") -> str:
    """Format `value`, or return a dash for None."""
    return "-" if value is None else format(value, format_spec)


def format_mean(seed_group: SeedGroup, column: str, format_spec: str = ".2f") -> str:
    """Format the mean of `column` over `seed_group`."""
    return format_cell(compute_mean(seed_group, column), format_spec)


def format_interval(estimate: Estimate | None) -> str:
    """Format the bounds of `estimate`, or return a dash for None."""
    return "-" if estimate is None else f"{estimate.low:.1f}-{estimate.high:.1f}"


def format_epsilon(row: Row, table_rows: Iterable[Row]) -> str:
    """Return the `eps` cell of `row`, which names the norm if the bounded `table_rows` have several."""
    if row.is_unrestricted:
        return "-"
    norms = {other.threat for other in table_rows if not other.is_unrestricted}
    return format_bound(row) if len(norms) > 1 else format_number(row.epsilon)


def format_cells(seed_group: SeedGroup, *, is_robust_interval: bool) -> dict[str, str]:
    """Return the cell under each header that depends only on `seed_group`."""
    row = seed_group[0]
    if is_robust_interval:
        estimate = estimate_robust_accuracy(seed_group)
    else:  # All seeds use the same images, so the sample size is that of one run.
        estimate = estimate_rate(fmean([row.success_rate for row in seed_group]), row.samples)
    return {
        "access": ACCESS_LABELS.get(row.access, row.access),
        "clean": format_mean(seed_group, "clean_accuracy"),
        "robust": format_mean(seed_group, "robust_accuracy"),
        "success": format_mean(seed_group, "success_rate"),
        INTERVAL_HEADER: format_interval(estimate),
        "valid": format_mean(seed_group, "valid_success_rate"),
        "distinct": format_mean(seed_group, "distinct_valid_rate"),
        "optimality": format_mean(seed_group, "optimality"),
        "passes": format_mean(seed_group, "passes", ",.0f"),
        "secs": format_mean(seed_group, "attack_seconds", ".1f"),
        "run": row.run_id,
    }


def list_warnings(seed_group: SeedGroup) -> list[str]:
    """Return the distinct warnings of all seeds, each on one line."""
    return list(dict.fromkeys(replace_control_characters(row.warning) for row in seed_group if row.warning))


def build_attack_footnotes(
    named_groups: Sequence[tuple[str, SeedGroup]], *, include_optimality: bool = True
) -> list[str]:
    """Return each attack's warnings and details. One that holds at only some epsilons of a sweep names them."""
    sweeps: dict[tuple[str, str, str], list[SeedGroup]] = defaultdict(list)
    for name, seed_group in named_groups:
        sweeps[name, seed_group[0].threat, format_goal(seed_group[0])].append(seed_group)
    footnotes = []
    for (name, *_), sweep in sweeps.items():
        epsilons_by_note: dict[tuple[str, str], set[float]] = defaultdict(set)
        for seed_group in sweep:
            notes = [("! ", warning) for warning in list_warnings(seed_group)]
            for note in [*notes, ("", "; ".join(_format_details(seed_group, include_optimality=include_optimality)))]:
                epsilons_by_note[note].add(seed_group[0].epsilon)
        epsilon_count = len({seed_group[0].epsilon for seed_group in sweep})
        for (marker, text), epsilons in epsilons_by_note.items():
            suffix = f" at eps {', '.join(map(format_number, sorted(epsilons)))}"
            if text:
                footnotes.append(f"{marker}{name}{suffix if len(epsilons) < epsilon_count else ''}: {text}.")
    return footnotes


def _format_details(seed_group: SeedGroup, *, include_optimality: bool) -> Iterator[str]:
    """Yield the statistics that have no table column."""
    row = seed_group[0]
    if len(seed_group) > 1 and row.seed_spread is not None:
        yield f"means over {len(seed_group)} seeds, with a standard deviation of {row.seed_spread:.2f} in valid"
    median_distance = compute_mean(seed_group, "median_distance")
    if median_distance is not None:
        yield f"median {row.threat} distance {median_distance:.3f}"
    if include_optimality and row.optimality is not None:
        yield f"optimality {format_mean(seed_group, 'optimality')}"
    if row.fit_passes is not None:
        yield f"fitted once, in {row.fit_passes:,} passes and {row.fit_seconds:,.0f} s"
    passes = compute_mean(seed_group, "passes_per_valid")
    if row.is_unrestricted and passes is not None:
        seconds = format_mean(seed_group, "seconds_per_valid", ".2g")
        yield f"in all, {passes:,.0f} passes and {seconds} s for each valid example"


def build_generator_footnotes(row: Row) -> list[str]:
    """Return the definitions of the columns valid and distinct, with the measured rates of the judge of `row`."""
    footnotes = [VALID_FOOTNOTE, DISTINCT_FOOTNOTE]
    if row.real_acceptance is not None:
        footnotes.append(
            f"The judge accepts {row.real_acceptance:.1f}% of the real test images, and "
            f"{row.outlier_acceptance:.1f}% of outliers."
        )
    return footnotes
