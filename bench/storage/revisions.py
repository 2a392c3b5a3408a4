"""Tracks the different results that jobs with the same digests have had."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.utils.files import write_json

FIRST_REVISION = ""


@dataclass(frozen=True)
class RevisionLog:
    """The revisions of a job, for all seeds. A revision is a state of the code that only its result reveals.

    Attributes:
        output_directory: The directory that contains `runs`.
        key: The hash of the job without its seed.
    """

    output_directory: Path
    key: str

    @property
    def path(self) -> Path:
        """The file of the log, which a job with only built-in code and one revision lacks."""
        return self.output_directory / "revisions" / f"{self.key}.json"

    def read_revisions(self) -> list[str]:
        """Return the revisions, from the most recently observed one. New runs belong to that one."""
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            return list(dict.fromkeys([*map(str, json.loads(self.path.read_bytes())["revisions"]), FIRST_REVISION]))
        return [FIRST_REVISION]

    def read_seed(self) -> int | None:
        """Return the seed at which the current revision was last observed, if it is known."""
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            return int(json.loads(self.path.read_bytes())["seed"])
        return None

    def set_current(self, revision: str, seed: int) -> None:
        """Record that `revision` is the most recently observed one, in a run at `seed`."""
        self.path.parent.mkdir(exist_ok=True)
        write_json(self.path, {"revisions": list(dict.fromkeys([revision, *self.read_revisions()])), "seed": seed})
