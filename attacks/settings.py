"""Converts optional settings and limits to plain values."""

from bench import Batch
from bench.utils.errors import BenchError


def get_resolved[Value](name: str, value: Value | None) -> Value:
    """Return `value`, which may be None only before `Attack.resolve` has run.

    Raises:
        BenchError: If `value`, the setting called `name`, is None.
    """
    if value is None:
        raise BenchError(f"{name} must be resolved to a value, got None")
    return value


def limit_passes(pass_count: int, batch: Batch) -> int:
    """Return `pass_count`, the passes per image, capped at `batch.max_passes` if the run has that limit."""
    return pass_count if batch.max_passes is None else min(pass_count, batch.max_passes)
