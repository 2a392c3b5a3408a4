"""Suites: TOML files that list attacks and their options. The built-in suites are in this directory."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from bench.core.config import AttackOptions
from bench.plugins import registry, specs
from bench.utils.errors import UsageError, build_unknown_name_error
from bench.utils.files import ensure_file_exists

MAX_FILE_BYTES = 1_000_000
_KEY_ALIASES = {"attacks": "attack", "rows": "row"}


class _RowTable(BaseModel, strict=True, extra="forbid", defer_build=True):
    """The schema of a `[[row]]` table. Each description completes the error message "KEY must be ..."."""

    attack: str | list[str] = Field([], description="a quoted spec, or a list of them")
    dataset: str | None = Field(None, description="a quoted name")
    targeted: bool | None = Field(None, description="true or false")
    norm: str | None = Field(None, description='a quoted name, such as "linf" or "l2"')
    eps: int | float | str | list[Any] | None = Field(
        None, description='a number, a quoted fraction such as "8/255", or a list of them'
    )
    max_passes: int | None = Field(None, description="an integer")
    eot: int | None = Field(None, description="an integer")
    title: str | None = Field(None, description="a quoted string")
    published: int | float | None = Field(None, ge=0, le=100, description="a percentage from 0 to 100")


class _RootTable(_RowTable):
    """The schema of a suite file. Its row keys, except `attack`, are defaults for every row."""

    description: str = Field("", description="a quoted string")
    note: str = Field("", description="a quoted string")
    samples: int | None = Field(None, description="an integer")
    row: list[dict[str, Any]] = Field([], description="a list of tables, each headed [[row]]")


@dataclass(frozen=True)
class SuiteEntry(AttackOptions):
    """An attack, and the options that the suite sets for it.

    Attributes:
        attack: A spec, a subclass of `Attack` or an instance.
        title: The row's name in a comparison with published results.
        published: The published success rate, in percent.
    """

    attack: Any
    title: str | None = None
    published: float | None = None


@dataclass(frozen=True)
class Suite:
    """A parsed suite file.

    Attributes:
        description: The summary that `bench list` prints.
        note: A footnote for the comparison with published results.
        samples: The default number of images.
        entries: Pairs of a data set name, or None for all data sets, and an entry.
    """

    description: str
    note: str
    samples: int | None
    entries: list[tuple[str | None, SuiteEntry]]

    def get_entries(self, dataset: str) -> list[SuiteEntry]:
        """Return the entries that apply to `dataset`.

        Raises:
            UsageError: If there are none.
        """
        entries = [entry for entry_dataset, entry in self.entries if entry_dataset in (None, dataset)]
        if not entries:
            raise UsageError(f"the suite has no attack for {dataset}")
        return entries


def list_built_in_suites() -> dict[str, Path]:
    """Return the file of each built-in suite, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def load_suite(name_or_path: str | Path) -> Suite:
    """Read and validate a suite.

    Args:
        name_or_path: The name of a built-in suite, or the path of a TOML file.

    Raises:
        UsageError: If the suite does not exist or is invalid.
    """
    path = _find_suite_file(str(name_or_path).strip())
    byte_count = path.stat().st_size
    if byte_count > MAX_FILE_BYTES:
        raise UsageError(f"{path} is too large: a suite must be <= {MAX_FILE_BYTES:,} bytes, got {byte_count:,}")
    try:
        return _parse_suite(path.read_text(encoding="utf-8-sig"), path.parent)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"cannot read the suite {path}: {error}") from error


def _find_suite_file(name: str) -> Path:
    built_in_suites = list_built_in_suites()
    if name in built_in_suites:
        return built_in_suites[name]
    path = Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise build_unknown_name_error("suite", name, built_in_suites)
    return ensure_file_exists(name)


def _parse_suite(text: str, directory: Path) -> Suite:
    root = _validate_table(_RootTable, tomllib.loads(text))
    defaults = root.model_dump(include=set(_RowTable.model_fields) - {"attack"}, exclude_unset=True)
    rows: list[_RowTable] = []
    if "attack" in root.model_fields_set or "row" not in root.model_fields_set:
        rows.append(root)
    for table in root.row:
        rows.append(_validate_table(_RowTable, defaults | _normalize_keys(table)))
    entries = [(row.dataset, entry) for row in rows for entry in _build_entries(row, directory)]
    return Suite(root.description, root.note, root.samples, entries)


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with aliases resolved and hyphens replaced by underscores."""
    normalized = {}
    for original_key, value in table.items():
        key = _KEY_ALIASES.get(original_key, original_key.replace("-", "_"))
        if key in normalized:
            raise UsageError(f"{key} is given twice")
        normalized[key] = value
    return normalized


def _validate_table[Model: _RowTable](model: type[Model], table: dict[str, Any]) -> Model:
    """Validate `table` against `model`, and raise a one-line `UsageError` for the first invalid key."""
    table = _normalize_keys(table)
    try:
        return model.model_validate(table)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    if key in model.model_fields:
        raise UsageError(f"{key} must be {model.model_fields[key].description}, got {table[key]!r}")
    if key in _RootTable.model_fields:
        raise UsageError(f"{key} belongs above the first [[row]]")
    raise build_unknown_name_error("key", key, model.model_fields)


def _build_entries(row: _RowTable, directory: Path) -> list[SuiteEntry]:
    attacks = [row.attack] if isinstance(row.attack, str) else row.attack
    if not attacks:
        raise UsageError(f"it needs attack = ... in each row, with {_RowTable.model_fields['attack'].description}")
    if row.dataset is not None and row.dataset not in registry.list_entry_points("datasets"):
        raise build_unknown_name_error("dataset", row.dataset, registry.list_entry_points("datasets"))
    options = row.model_dump(include=set(_RowTable.model_fields) - {"attack", "dataset"})
    return [SuiteEntry(_resolve_attack_file(attack, directory), **options) for attack in attacks]


def _resolve_attack_file(attack_spec: str, directory: Path) -> str:
    """Return `attack_spec` with its file, if it has one, resolved against the suite's `directory`."""
    file = specs.parse_spec(attack_spec).file
    if file is None:
        return attack_spec
    return attack_spec.replace(file, str(directory / Path(file).expanduser()), 1)
