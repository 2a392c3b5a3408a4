"""The files of the runs in an output directory. A run is finished if and only if its record exists."""

import json
import logging
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from bench.storage.migrations import migrate_costs, migrate_outcomes
from bench.storage.records import FORMAT, Record
from bench.utils.errors import BenchError, UsageError, describe_exception
from bench.utils.files import write_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one run.

    Attributes:
        path: `runs/RUN_ID` in the output directory.
    """

    path: Path

    @property
    def output_directory(self) -> Path:
        """The directory that contains `runs`."""
        return self.path.parents[1]

    @property
    def record_path(self) -> Path:
        """The file of the run's `Record`."""
        return self.path / "record.json"

    @property
    def arrays_path(self) -> Path:
        """The file of the run's images and per-image outcomes."""
        return self.path / "examples.npz"

    @property
    def shards_directory(self) -> Path:
        """The directory of the finished shards of an unfinished run."""
        return self.path / "shards"

    @property
    def lock_path(self) -> Path:
        """The file that a process locks while it writes to the run."""
        return self.path / ".lock"

    def get_judge_result_path(self, judge_digest: str) -> Path:
        """Return the file of the per-image results of the judge with the hash `judge_digest`."""
        return self.path / f"verdicts-{judge_digest[:12]}.npz"

    def write_record(self, record: Record) -> None:
        """Write `record` atomically, in the current format."""
        write_json(self.record_path, {"format": FORMAT, **asdict(record)})

    def read_record(self) -> Record:
        """Read the run's record and migrate it to the current format.

        Raises:
            BenchError: If the record is corrupt or has a newer format.
            OSError: If the file cannot be read.
        """
        try:
            content = _parse_json(self.record_path.read_bytes())
            version = content.pop("format")
            if version > FORMAT:
                raise BenchError(f"{self.record_path} has format {version}, from a newer version of bench")
            record = Record(**migrate_costs(content, version))
            return migrate_outcomes(record, self.arrays_path, self.get_judge_result_path)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self.build_corrupt_record_error(error) from error

    def build_corrupt_record_error(self, cause: Exception) -> BenchError:
        """Return the one-line error for a record whose content raised `cause`."""
        reason = _describe_invalid_field(cause) if isinstance(cause, ValidationError) else describe_exception(cause)
        return BenchError(f"{self.record_path} is corrupt ({reason}); delete its directory to run it again")


def _parse_json(content: bytes) -> Any:
    """Parse `content` with pydantic's parser, which is about three times as fast as `json`."""
    try:
        return from_json(content)
    except ValueError:
        return json.loads(content)  # Only `json` accepts a byte order mark, or the surrogates of a non-UTF-8 file name.


def _describe_invalid_field(error: ValidationError) -> str:
    """Describe the first invalid field of `error` on one line."""
    detail = error.errors()[0]
    name = " ".join(".".join(map(str, detail["loc"])).split())
    match detail["type"]:
        case "missing":
            return f"{name} is missing"
        case "unexpected_keyword_argument":
            return f"{name} is not a known field"
        case "value_error":
            return " ".join(str(detail["ctx"]["error"]).split())
    expected = detail["msg"].replace("Input should", "must").partition(",")[0]
    return f"{name} {expected}, got {reprlib.repr(detail['input'])}"


def get_run_directory(output_directory: Path, run_id: str) -> RunDirectory:
    """Return the directory of the run `run_id`, whether or not it exists."""
    return RunDirectory(output_directory / "runs" / run_id)


def get_snapshot_path(output_directory: Path, data_digest: str) -> Path:
    """Return the file of the clean images of the runs on a user's dataset whose `data` hash is `data_digest`."""
    return output_directory / "datasets" / f"{data_digest[:20]}.npz"


def _list_finished_runs(output_directory: Path) -> list[RunDirectory]:
    return [RunDirectory(path.parent) for path in sorted(output_directory.glob("runs/*/record.json"), key=str)]


def read_records(output_directory: Path) -> Iterator[Record]:
    """Yield the record of each finished run. An unreadable record is logged and skipped."""
    for run in _list_finished_runs(output_directory):
        try:
            yield run.read_record()
        except (BenchError, OSError) as error:
            logger.warning("Skipped: %s", error)


def update_failure(output_directory: Path, key: str, message: str | None) -> None:
    """Store or delete the error message of a job.

    Args:
        output_directory: The directory that holds the runs.
        key: The identifier of the job.
        message: The error message, or None if the job has succeeded.
    """
    path = output_directory / "failures" / f"{key}.json"
    if message is None:
        path.unlink(missing_ok=True)
        return
    with suppress(OSError):  # For example a full disk, which `message` already reports.
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"created": datetime.now(UTC).isoformat(timespec="seconds"), "error": message})


def read_failures(output_directory: Path) -> Iterator[str]:
    """Yield the error message and the file of each stored failure that is readable."""
    for path in sorted(output_directory.glob("failures/*.json")):
        with suppress(KeyError, OSError, TypeError, ValueError):
            yield f"{json.loads(path.read_bytes())['error']} ({path})"


def find_run(output_directory: Path, prefix: str) -> RunDirectory:
    """Return the finished run whose id starts with `prefix`.

    Raises:
        UsageError: If no run matches, or more than one.
    """
    matches = [run for run in _list_finished_runs(output_directory) if run.path.name.startswith(prefix.strip())]
    if not matches:
        hint = "`bench leaderboard` lists the runs of an output directory (--out)"
        raise UsageError(f"there is no run {prefix!r} in {output_directory}; {hint}")
    if len(matches) > 1:
        raise UsageError(f"{len(matches)} runs start with {prefix!r}; give a longer prefix of the id")
    return matches[0]
