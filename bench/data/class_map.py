"""Reads the value of `--class-map`, which gives the model output of each class of a dataset."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.utils.errors import UsageError, check_usage, wrap_user_errors
from bench.utils.files import ensure_file_exists

DELIMITERS = ",;\t"
MAX_FILE_SIZE = 2**25
INDEX_PATTERN = re.compile(r"(\d{1,9})(\.0+)?")

type Rows = list[tuple[str, ...]]


class ClassMap(NamedTuple):
    """A parsed class map.

    Attributes:
        name: The file's name, for error messages.
        outputs: For each class of the dataset, the index or the name of a model output.
        output_count: The number of outputs that the model must have, if the file lists them all.
        is_shared: Whether the command has several models. Then one with an output for each class may not need the map.
    """

    name: str
    outputs: tuple[str, ...]
    output_count: int | None = None
    is_shared: bool = False


def normalize_name(name: str) -> str:
    """Return a form of `name` that ignores case, and equates underscores, hyphens and spaces."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def read_class_map(source: str | Path | Mapping[Any, Any], classes: Sequence[str]) -> ClassMap:
    """Read the entries for `classes` from a dict or a file. Other entries, such as a header, are ignored.

    Raises:
        UsageError: If the file is unreadable, or a class has no entry or several.
    """
    if isinstance(source, Mapping):
        return _select_entries("class_map", [_convert_json(source)], classes)
    path = ensure_file_exists(source)
    check_usage(path.stat().st_size <= MAX_FILE_SIZE, f"{path} must have at most {MAX_FILE_SIZE:,} bytes")
    tables = wrap_user_errors(lambda: _read_tables(path), f"cannot read {path} as UTF-8 CSV or JSON")
    return _select_entries(str(path), tables, classes)


def _read_tables(path: Path) -> list[Rows]:
    """Return the rows of `path` under each delimiter that it may have, without blank cells and rows."""
    if path.suffix.lower() == ".json":
        # Lists of pairs, because a dict would drop a repeated key.
        return [_convert_json(json.loads(path.read_bytes(), object_pairs_hook=tuple))]
    text = path.read_text(encoding="utf-8-sig")
    readers = (csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True) for delimiter in DELIMITERS)
    tables = ([tuple(filter(None, map(str.strip, row))) for row in reader] for reader in readers)
    return [[row for row in table if row] for table in tables]


def _convert_json(content: Any) -> Rows:
    """Convert a list of names, a dict or a tuple of its items to rows. A list of values gives a row for each."""
    if isinstance(content, list):
        return [tuple(map(str, item)) if isinstance(item, list) else (str(item),) for item in content]
    items = content.items() if isinstance(content, Mapping) else content
    return [(str(key), str(item)) for key, value in items for item in (value if isinstance(value, list) else [value])]


def _list_pairs(row: tuple[str, ...]) -> Rows:
    """Return `row` if it has two cells. A longer row with one integer gives each other cell paired with it."""
    if len(row) == 2:
        return [row]
    indices = [cell for cell in row if INDEX_PATTERN.fullmatch(cell)]
    return [(cell, indices[0]) for cell in row if cell != indices[0]] if len(indices) == 1 else []


def _select_entries(name: str, tables: Sequence[Rows], classes: Sequence[str]) -> ClassMap:
    """Return the first reading of `tables` that has all of `classes`: as pairs, as reversed pairs or as a list."""
    readings: list[tuple[Rows, int | None]] = []
    for rows in tables:
        pairs = [pair for row in rows for pair in _list_pairs(row)]
        readings += [(pairs, None), ([pair[::-1] for pair in pairs], None)]
    for rows in tables:
        if all(len(row) == 1 for row in rows):
            readings.append(([(row[0], str(index)) for index, row in enumerate(rows)], len(rows)))
    missing_classes = list(classes)
    for pairs, output_count in readings:
        exact_outputs, similar_outputs = defaultdict(set), defaultdict(set)
        for class_name, output in pairs:
            exact_outputs[class_name].add(output)
            similar_outputs[normalize_name(class_name)].add(output)
        outputs = {key: exact_outputs[key] or similar_outputs[normalize_name(key)] for key in classes}
        if all(outputs.values()):
            for class_name, values in outputs.items():
                check_usage(len(values) == 1, f"{name} gives {class_name!r} several outputs: {sorted(values)}")
            return ClassMap(name, tuple(min(outputs[key]) for key in classes), output_count)
        missing_classes = min(missing_classes, [key for key in classes if not outputs[key]], key=len)
    raise UsageError(
        f"{name} has no entry for {len(missing_classes):,} of the {len(classes):,} classes, such as "
        f"{missing_classes[0]!r}. Write each as a row of two columns: the class, and the index of its output"
    )
