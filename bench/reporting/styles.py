"""Gives each model and attack a color and a marker that do not depend on the order or the results of the runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from zlib import crc32

from bench.analysis.models import get_model_key
from bench.analysis.rows import Row

COLOR_COUNT = 10
MARKERS = "os^DvP*"
LINE_STYLES = ("-", "--", "-.", ":")


class Style(NamedTuple):
    """The matplotlib properties of a series."""

    color: str
    marker: str
    linestyle: str


def _build_style(index: int) -> Style:
    """Return the style at `index`. A color that repeats gets another marker and line style."""
    linestyle = LINE_STYLES[index // COLOR_COUNT % len(LINE_STYLES)]
    return Style(f"C{index % COLOR_COUNT}", MARKERS[index % len(MARKERS)], linestyle)


def _assign_styles[Key](preferred_indices: Mapping[Key, int], index_count: int) -> dict[Key, Style]:
    """Give each key its preferred index. If an earlier key has it, use the first unused one below `index_count`."""
    keys_by_index: dict[int, Key] = {}
    displaced_keys = [key for key, index in preferred_indices.items() if keys_by_index.setdefault(index, key) != key]
    unused_indices = [index for index in range(index_count) if index not in keys_by_index]
    keys_by_index |= zip(unused_indices, displaced_keys, strict=False)
    return {key: _build_style(index) for index, key in keys_by_index.items()}


def assign_attack_styles(names: Iterable[str]) -> dict[str, Style]:
    """Return a style for each attack name. It follows from the name's hash, unless another name has that style."""
    indices = {name: crc32(name.encode(errors="replace")) % COLOR_COUNT for name in sorted(set(names))}
    return _assign_styles(indices, len(indices))


def assign_model_styles(rows: Sequence[Row]) -> dict[tuple[str, str, int], Style]:
    """Return a style for each model key. It follows from the order of the models' first runs."""
    ordered_rows = sorted(rows, key=lambda row: (row.target_index is None, get_model_key(row)))
    indices = {get_model_key(row): row.target_index or 0 for row in ordered_rows}
    return _assign_styles(indices, len(indices))
