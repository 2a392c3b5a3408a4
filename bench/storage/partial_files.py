"""Removes the temporary files of killed writers from directories that concurrent commands share."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bench.storage.run_directory import RunDirectory

PARTIAL_PATTERN = ".*.partial"
UNLOCKED_WRITE_TIMEOUT_SECONDS = 3600
"""The age from which a temporary file is stale in a directory whose writers hold no lock."""


def _remove_if_unlocked(partial_paths: Iterable[Path], lock_paths: Iterable[Path]) -> None:
    """Remove `partial_paths`, listed before this call, unless a process holds one of `lock_paths`."""
    with suppress(OSError):  # A read-only directory, or filelock's `Timeout`.
        for lock_path in lock_paths:
            with FileLock(lock_path, blocking=False):
                pass
        for path in partial_paths:
            path.unlink(missing_ok=True)


@contextmanager
def remove_stale_on_exit(directory: Path, lock_pattern: str) -> Iterator[None]:
    """Remove the temporary files that are in `directory` both before and after the block, if no writer is live.

    Args:
        directory: The directory, which need not exist.
        lock_pattern: The glob of the lock files in `directory`, of which each writer holds one.
    """
    partial_paths = list(directory.glob(PARTIAL_PATTERN))
    yield
    if partial_paths:
        _remove_if_unlocked(partial_paths, directory.glob(lock_pattern))


def remove_stale_from_runs(output_directory: Path) -> None:
    """Remove the temporary files of every run in `output_directory` that no command is working on."""
    for path in output_directory.glob(f"runs/*/{PARTIAL_PATTERN}"):
        _remove_if_unlocked([path], [RunDirectory(path.parent).lock_path])
    for path in output_directory.glob(f"runs/*/shards/{PARTIAL_PATTERN}"):
        _remove_if_unlocked([path], [RunDirectory(path.parents[1]).lock_path])
    for name in ("datasets", "failures", "revisions"):
        for path in (output_directory / name).glob(PARTIAL_PATTERN):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > UNLOCKED_WRITE_TIMEOUT_SECONDS:
                    path.unlink()
