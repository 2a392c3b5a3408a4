"""Compares stored runs: ranks, ties, means over seeds, the worst case and optimality."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from bench.analysis.optimality import compute_optimality
from bench.analysis.rows import Row
from bench.analysis.statistics import are_tied
from bench.storage.arrays import Array
from bench.storage.records import Record, unpack_mask


def group_rows(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    """Group `rows` by `key`, in order of first occurrence."""
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def get_section_key(row: Row) -> tuple[object, ...]:
    """Return the values that are equal for rows that are ranked together and share a worst case."""
    return row.comparison_key, row.threat_model, row.data_hash


def get_attack_key(row: Row) -> tuple[object, ...]:
    """Return the values that identify an attack by its label and content, at any eps and seed."""
    return row.label, row.attack_hash, row.assets_hash, row.max_passes


def group_seeds(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows that differ only in their seed. A second run at the same seed goes into another group."""
    occurrences: Counter[Hashable] = Counter()

    def get_group_key(row: Row) -> Hashable:
        key = get_section_key(row), row.attack, row.settings, row.attack_hash, row.assets_hash, row.max_passes
        occurrences[key, row.seed] += 1
        return key, occurrences[key, row.seed]

    return group_rows(rows, get_group_key)


def compute_mean(rows: Sequence[Row], column: str) -> float | None:
    """Return the mean of `column` over `rows`, or None if any row has no value."""
    values = [getattr(row, column) for row in rows]
    return None if None in values else statistics.fmean(values)


def rank_rows(rows: Sequence[Row], records: Mapping[str, Record]) -> None:
    """Set the columns that compare each row with the others of the same section key.

    Args:
        rows: The rows to modify in place.
        records: The record of each row, by run id.
    """
    for section in group_rows(rows, get_section_key):
        outcomes = {}
        for row in section:
            mask = get_valid_successes(records[row.run_id], row.judge)
            if mask is not None:
                outcomes[row.run_id] = mask
        seed_groups = group_seeds(section)
        for seed_group in seed_groups:
            _set_seed_statistics(seed_group)
        _set_ranks(sorted(seed_groups, key=lambda seed_group: -seed_group[0].ranking_score), outcomes)
        if not section[0].is_unrestricted:
            _set_worst_case_rates(section, outcomes)
            worst_case_accuracy = compute_worst_case_accuracy(section)
            for row in section:
                row.worst_case_robust_accuracy = worst_case_accuracy
    _set_optimality(rows)


def get_valid_successes(record: Record, judge: str | None) -> Array | None:
    """Return a mask of the valid successes, or None if it is unknown or corrupt."""
    packed = record.outcomes
    if record.is_unrestricted:
        packed = record.verdicts[judge].outcomes if judge in record.verdicts else None
    if not packed:
        return None
    try:
        return unpack_mask(packed, record.samples)
    except ValueError:
        return None


def _set_seed_statistics(seed_group: Sequence[Row]) -> None:
    rates = [row.valid_success_rate for row in seed_group if row.valid_success_rate is not None]
    mean = round(statistics.fmean(rates), 4) if rates else None
    std = round(float(np.std(rates, ddof=1)), 4) if len(rates) > 1 else None
    for row in seed_group:
        row.seeds, row.seed_mean, row.seed_spread = len(seed_group), mean, std


def compute_mean_outcomes(seed_group: Sequence[Row], outcomes: Mapping[str, Array]) -> Array | None:
    """Return the fraction of seeds at which each image is a valid success, or None if a mask is unknown."""
    if any(row.run_id not in outcomes for row in seed_group):
        return None
    if len(seed_group) == 1:  # The common case, in which `np.mean` is much slower.
        return outcomes[seed_group[0].run_id].astype(np.float32)
    mean_outcomes: Array = np.mean([outcomes[row.run_id] for row in seed_group], axis=0, dtype=np.float32)
    return mean_outcomes


def compute_ranks(scores: Sequence[float | None], outcomes: Sequence[Array | None]) -> list[tuple[int, bool]]:
    """Return the rank of each entry, and whether another entry has the same rank.

    An entry gets the preceding rank unless it is significantly worse than the first entry of that rank.

    Args:
        scores: The score of each entry, the best first.
        outcomes: The outcome of each entry on each image, or None if it is unknown.
    """
    ranks, first_index = [], 0
    for index, (score, entry_outcomes) in enumerate(zip(scores, outcomes, strict=True)):
        is_tied, first_outcomes = score == scores[first_index], outcomes[first_index]
        if not is_tied and entry_outcomes is not None and first_outcomes is not None:
            is_tied = are_tied(entry_outcomes, first_outcomes)
        if not is_tied:
            first_index = index
        ranks.append(first_index + 1)
    counts = Counter(ranks)
    return [(rank, counts[rank] > 1) for rank in ranks]


def _set_ranks(seed_groups: Sequence[list[Row]], outcomes: Mapping[str, Array]) -> None:
    """Rank `seed_groups`, which are sorted best first."""
    ranks = compute_ranks(
        [seed_group[0].seed_mean for seed_group in seed_groups],
        [compute_mean_outcomes(seed_group, outcomes) for seed_group in seed_groups],
    )
    for seed_group, (rank, is_tied) in zip(seed_groups, ranks, strict=True):
        for row in seed_group:
            row.rank, row.tied = rank, is_tied


def _get_target_seed(row: Row) -> int | None:
    """Return the seed that selects the row's target classes, or None if they do not depend on the seed."""
    return row.seed if row.goal == "targeted" and row.target_class is None else None


def _set_worst_case_rates(section: Sequence[Row], outcomes: Mapping[str, Array]) -> None:
    """Set the percentage of images on which any run succeeds, among runs with the same target classes."""
    for group in group_rows(section, _get_target_seed):
        if len(group) > 1 and all(row.run_id in outcomes for row in group):
            union = np.logical_or.reduce([outcomes[row.run_id] for row in group])
            # With `eot`, a mask has one draw for each image, so the union can be below an expected rate.
            rate = max(round(100 * float(union.mean()), 4), *(row.success_rate for row in group))
            for row in group:
                row.worst_case_success_rate = rate


def compute_worst_case_mask(rows: Sequence[Row]) -> Array | None:
    """Return the mask of the images that are robust in all `rows` with known outcomes, or None if all are unknown."""
    masks = [row.outcomes.is_robust for row in rows if row.outcomes]
    return np.logical_and.reduce(masks) if masks else None


def compute_worst_case_accuracy(rows: Sequence[Row]) -> float | None:
    """Return the percentage of images that are robust in all `rows`, or None if no row has a robust accuracy."""
    rates = [row.robust_accuracy for row in rows if row.robust_accuracy is not None]
    # With `eot`, a mask has one draw for each image, so the intersection can be above an expected rate.
    if len(rates) > 1 and (mask := compute_worst_case_mask(rows)) is not None:
        rates.append(round(100 * float(mask.mean()), 4))
    return min(rates, default=None)


def _set_optimality(rows: Sequence[Row]) -> None:
    """Score the minimum-distance runs that share a model, images, norm and goal. Distances do not depend on eps."""

    def get_group_key(row: Row) -> Hashable:
        return row.comparison_key, row.data_hash, row.threat, row.goal, row.target_class, _get_target_seed(row)

    distances = {
        row.run_id: row.outcomes.min_distances
        for row in rows
        if row.outcomes and row.outcomes.min_distances is not None
    }
    for group in group_rows((row for row in rows if row.run_id in distances), get_group_key):
        if len({get_attack_key(row) for row in group}) < 2:  # A single attack is its own reference.
            continue
        if scores := compute_optimality([distances[row.run_id] for row in group]):
            for row, score in zip(group, scores, strict=True):
                row.optimality = score
