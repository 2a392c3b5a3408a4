"""Migrates the records and fits of earlier releases to the current formats."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from bench.storage.arrays import Array, read_arrays
from bench.storage.records import Record, pack_mask
from bench.utils.files import write_atomically


def migrate_costs(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the `content` of a record in format `version`, with None for costs that are unknown.

    Before format 5, `bench score` stored the cost of reading its file.
    """
    if version < 5 and content.get("backend") == "file":
        return content | dict.fromkeys(["forward_passes", "backward_passes", "attack_seconds"])
    return content


def migrate_outcomes(record: Record, arrays_path: Path, get_judge_result_path: Callable[[str], Path]) -> Record:
    """Return `record` with the `outcomes` that formats 1 to 3 lack, read from the run's arrays.

    Args:
        record: The record as stored.
        arrays_path: The run's `examples.npz`.
        get_judge_result_path: Returns the file of the judge with a given digest.

    Returns:
        The completed record. An `outcomes` field stays None if its file is missing or corrupt.
    """
    if record.outcomes and all(result.outcomes for result in record.verdicts.values()):
        return record
    success = _read_mask(arrays_path, "success", record.samples)
    if success is None:
        return record
    results = dict(record.verdicts)
    for name, result in record.verdicts.items():
        accepted = _read_mask(get_judge_result_path(result.digest), "accepted", record.samples)
        if not result.outcomes and accepted is not None:
            results[name] = replace(result, outcomes=pack_mask(success & accepted))
    return replace(record, outcomes=record.outcomes or pack_mask(success), verdicts=results)


def _read_mask(path: Path, name: str, length: int) -> Array | None:
    try:
        (mask,) = read_arrays(path, name)
    except (BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError):
        return None
    return mask if mask.shape == (length,) else None


def migrate_fit_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
    """Return the tensors of a stored fit, with any layers that were since added to its network.

    An Adaptive GAN refiner for color images may lack `tone`. That layer is added as the identity.
    """
    is_refiner = {"history", "read.weight", "write.weight", "steers.0.by_pair.weight"} <= tensors.keys()
    if not is_refiner or "tone.spread" in tensors:
        return tensors
    weight = tensors["read.weight"]
    channel_count = weight.shape[1]
    if channel_count == 1:
        return tensors
    added = {"tone.spread": weight.new_ones(())}
    for table in ("by_pair", "by_target"):
        row_count = len(tensors[f"steers.0.{table}.weight"])
        added[f"tone.{table}.weight"] = weight.new_zeros(row_count, 2 * channel_count)
    return tensors | added


def migrate_fit_name(former_path: Path, path: Path) -> Path | None:
    """Return the file of a cached fit, or None if there is none.

    A fit that is only at `former_path` is copied to `path`, if the directory is writable. The key of 0.1.0 includes
    the comments in a user's model or generator, so editing a comment would invalidate the fit.
    """
    if path.is_file():
        return path
    if not former_path.is_file():
        return None
    try:
        with write_atomically(path) as file:
            file.write(former_path.read_bytes())
    except OSError:
        return former_path
    return path
