"""Single-line labels for rows, used by both tables and figures."""

import re
from collections.abc import Sequence

from bench.analysis.ranking import compute_mean
from bench.analysis.rows import Row
from bench.plugins import default_judges
from bench.plugins.specs import format_number


def replace_control_characters(text: str) -> str:
    """Replace each control character with a space, so that a user's text stays on one line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def format_attack_name(row: Row) -> str:
    """Return the row's label, followed by its query budget if it has one."""
    return replace_control_characters(row.attack_name)


def format_bound(row: Row) -> str:
    """Return the norm and epsilon, such as "linf 8/255", or "unrestricted"."""
    return row.threat if row.is_unrestricted else f"{row.threat} {format_number(row.epsilon)}"


def format_goal(row: Row) -> str:
    """Return the goal, followed by the target class if it is fixed."""
    return row.goal if row.target_class is None else replace_control_characters(f"{row.goal} at {row.target_class}")


def format_threat_model(row: Row) -> str:
    """Return the bound and the goal, such as "linf 0.3, untargeted"."""
    return f"{format_bound(row)}, {format_goal(row)}"


def format_threat_models(rows: Sequence[Row]) -> str:
    """Return the threat model of `rows`, which share their norm and goal, without eps if they have several."""
    row = rows[0]
    return format_threat_model(row) if len({row.eps for row in rows}) == 1 else f"{row.threat}, {format_goal(row)}"


def shorten_text(text: str, max_length: int) -> str:
    """Return `text` without its middle if it is longer than `max_length`. Its end is kept, as it may be a hash."""
    if len(text) <= max_length:
        return text
    part_length = (max_length - 1) // 2
    return f"{text[:part_length]}…{text[-part_length:]}"


def format_judge_suffix(row: Row) -> str:
    """Return a title suffix that names the judge, or "" for the bundled judge or none."""
    return "" if row.judge in (None, default_judges.BUNDLED_JUDGE) else f", judge {row.judge}"


def format_eot_suffix(row: Row) -> str:
    """Return a title suffix with the number of averaged passes, or "" if the run has none."""
    return "" if row.eot is None else f", eot {row.eot}"


def append_warning_marker(text: str, rows: Sequence[Row]) -> str:
    """Return `text`, followed by an exclamation mark if any of `rows` has a warning."""
    return f"{text} !" if any(row.warning for row in rows) else text


def format_title(row: Row, target_name: str | None = None) -> str:
    """Return the data set, target, sample count, judge and eot. `target_name` overrides the row's target."""
    if target_name is None:
        target_name = row.target
    title = f"{row.dataset}, target {target_name}, {row.samples:,} samples"
    return replace_control_characters(title + format_judge_suffix(row) + format_eot_suffix(row))


def format_distinct_suffix(seed_group: Sequence[Row]) -> str:
    """Return a generator's mean distinct valid rate as a suffix for a figure's label, and whether it is an estimate."""
    rate = compute_mean(seed_group, "distinct_valid_rate")
    row = seed_group[0]
    if not row.is_unrestricted:
        return ""
    suffix = "" if rate is None else f", distinct {rate:.2f}%"
    return f"{suffix} (estimate)" if default_judges.is_estimate(row.judge, row.dataset) else suffix
