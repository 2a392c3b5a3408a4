"""The data directory, path checks and atomic writes."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from bench.utils.errors import UsageError


def get_data_directory() -> Path:
    """Return the directory of data sets and fitted attacks: `BENCH_DATA`, or else `bench` in the user's cache."""
    if directory := os.environ.get("BENCH_DATA"):
        return Path(directory).expanduser()
    import pooch

    return Path(pooch.os_cache("bench"))


def ensure_file_exists(path: Path | str) -> Path:
    """Return `path` with `~` expanded.

    Raises:
        UsageError: If `path` is not a file.
    """
    expanded_path = Path(path).expanduser()
    if not expanded_path.is_file():
        raise UsageError(f"there is no file {path}")
    return expanded_path


def ensure_writable_directory(directory: Path) -> Path:
    """Create and return `directory`, and check that it is writable, so that a long run does not fail at its end.

    Raises:
        UsageError: If `directory` cannot be created or written.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UsageError(f"cannot write to the directory {directory}: {error.strerror}") from error
    return directory


def ensure_writable_file(path: Path) -> Path:
    """Return `path`, after checking that it can be written. Create its directory if necessary.

    Raises:
        UsageError: If `path` is a directory or read-only, or if its directory is not writable.
    """
    if not path.exists():
        ensure_writable_directory(path.parent)
    elif path.is_dir():
        raise UsageError(f"cannot write to {path}: it is a directory")
    elif not os.access(path, os.W_OK):
        raise UsageError(f"cannot write to {path}: it is read-only")
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once the block has succeeded and the data is flushed to disk.

    The new file has the permissions of the file that it replaces.
    """
    partial_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        with partial_path.open("wb") as file:
            with suppress(FileNotFoundError, PermissionError):  # Some file systems have no permissions to set.
                shutil.copymode(path, partial_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of killed `write_atomically` calls. The caller must hold the lock of `directory`."""
    for partial_path in directory.glob(".*.partial"):
        partial_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path`, which may be a link, a pipe or a device. A regular file is written atomically."""
    if path.exists() and not path.is_file():
        path.write_bytes(text.encode())
    else:
        with write_atomically(path.resolve()) as file:
            file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as indented JSON without NaN or infinity."""
    with write_atomically(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")
