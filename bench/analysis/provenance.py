"""Derives from a record what its attack was given, so that runs are compared by content and not by name."""

import re

from bench.storage.records import Record

FILE_BACKEND = "file"
"""The backend of the runs that `bench score` stores."""
UNKNOWN_ACCESS = "unknown"
_REFERENCE_PATTERN = re.compile(r"\.[A-Za-z]|[(<]|=\[?[/~]")
"""Matches settings that contain a file name or an object's repr, either of which can stand for different content."""


def get_access(record: Record) -> str:
    """Return the attack's access to the target, which is unknown for images that were generated elsewhere."""
    return UNKNOWN_ACCESS if record.backend == FILE_BACKEND else record.access


def get_assets_digest(record: Record) -> str | None:
    """Return the hash of the files and weights that the attack used.

    A record before format 5 has no such hash. If its attack may have read a user's file or object, the result is the
    run id, which equals no other run's. Otherwise it is None.
    """
    if digest := record.digests.get("assets"):
        return digest
    if record.backend == FILE_BACKEND or _REFERENCE_PATTERN.search(record.settings):
        return record.run_id
    return None
