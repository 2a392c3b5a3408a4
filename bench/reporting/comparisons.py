"""Splits rows into the groups that one table or chart may compare, and names what distinguishes similar ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from bench.analysis.ranking import group_rows
from bench.analysis.rows import Row
from bench.reporting.labels import format_attack_name, format_eot_suffix, format_title, replace_control_characters

Descriptions = Mapping[str, Callable[[Row], object]]
"""For each property in which rows may differ, its displayed name and a function that returns its value."""

SHORT_HASH_LENGTH = 7
TABLE_PROPERTIES: Descriptions = {
    "test images": lambda row: row.data_hash,
    "judge": lambda row: row.judge_hash,
}
ATTACK_PROPERTIES: Descriptions = {
    "code": lambda row: row.attack_hash[:SHORT_HASH_LENGTH],
    "assets": lambda row: row.assets_hash and row.assets_hash[:SHORT_HASH_LENGTH],
}


def build_target_names(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    """Map each target's name and hash to a display name, which includes the hash if the name is ambiguous."""
    names = {}
    for group in group_rows(rows, lambda row: (row.dataset, row.target)):
        name = group[0].target
        hashes = {row.target_hash for row in group}
        for target_hash in hashes:
            names[name, target_hash] = f"{name} ({target_hash})" if len(hashes) > 1 else name
    return names


def build_model_namer(rows: Sequence[Row]) -> Callable[[Row], str]:
    """Return a function that gives a row's model a name that no other model of `rows` has."""
    names = build_target_names(rows)
    return lambda row: replace_control_characters(names[row.target, row.target_hash]) + format_eot_suffix(row)


def _describe_differences(rows: Sequence[Row], properties: Descriptions) -> list[list[str]]:
    """Return, for each row, the name and value of each of `properties` that is not equal across `rows`."""
    varying = {name: get_value for name, get_value in properties.items() if len(set(map(get_value, rows))) > 1}
    return [[f"{name} {get_value(row) or 'none'}" for name, get_value in varying.items()] for row in rows]


def build_titles(groups: Sequence[Sequence[Row]], format_row_title: Callable[[Row], str]) -> list[str]:
    """Return the title of each group's first row. Equal titles are extended by what distinguishes their groups."""
    titles = {}
    for rows in group_rows((group[0] for group in groups), format_row_title):
        for row, differences in zip(rows, _describe_differences(rows, TABLE_PROPERTIES), strict=True):
            titles[id(row)] = ", ".join([format_row_title(row), *differences])
    return [titles[id(group[0])] for group in groups]


def disambiguate_labels(rows: Sequence[Row]) -> list[Row]:
    """Return `rows`, with a hash in the label of attacks that have the same name but different code or assets."""
    copies = {}
    for group in group_rows(rows, format_attack_name):
        for row, differences in zip(group, _describe_differences(group, ATTACK_PROPERTIES), strict=True):
            if differences:
                copies[id(row)] = replace(row, label=f"{row.label} ({', '.join(differences)})")
    return [copies.get(id(row), row) for row in rows]


def group_comparable_rows(rows: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    """Return a unique title and the rows, with unambiguous labels, for each comparison key and set of test images."""
    groups = []
    for group in group_rows(rows, lambda row: row.comparison_key):
        groups += group_rows(group, lambda row: row.data_hash) if _has_different_test_images(group) else [group]
    target_names = build_target_names(rows)
    titles = build_titles(groups, lambda row: format_title(row, target_names[row.target, row.target_hash]))
    return list(zip(titles, map(disambiguate_labels, groups), strict=True))


def _has_different_test_images(rows: Sequence[Row]) -> bool:
    """Return whether the test images differ other than through `target_class`, which skips the images of one class."""
    subsets = {(row.target_class, row.data_hash) for row in rows if row.data_hash}
    return len(subsets) > len({target_class for target_class, _ in subsets})
