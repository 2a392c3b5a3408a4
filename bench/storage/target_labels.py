"""Stores how each target is displayed. A label is not part of a run id, so renaming a target repeats no run."""

import hashlib
import json
import logging
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from bench.utils.files import write_json

logger = logging.getLogger(__name__)

TargetKey = tuple[str, str]
"""A target's recorded name and its abbreviated hash."""


class TargetLabel(BaseModel, defer_build=True):
    """The content of a file in `targets/`.

    Attributes:
        target: The name in the target's records.
        target_hash: The CSV column of the same name.
        name: The value of `--name`, if it was ever given.
        index: The number of targets that were labeled earlier, which selects the color in charts.
    """

    target: str
    target_hash: str
    name: str | None
    index: NonNegativeInt


def read_labels(output_directory: Path) -> dict[TargetKey, TargetLabel]:
    """Return the stored labels. An unreadable file is logged and skipped."""
    labels = {}
    for path in sorted(output_directory.glob("targets/*.json")):
        try:
            label = TargetLabel.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError):
            logger.warning("Skipped: %s is corrupt; delete it, and pass --name again.", path)
        else:
            labels[label.target, label.target_hash] = label
    return labels


def update_label(output_directory: Path, key: TargetKey, name: str | None) -> None:
    """Store the display name of the target `key`. None keeps any stored name."""
    labels = read_labels(output_directory)
    stored = labels.get(key)
    if stored and name in (None, stored.name):
        return
    label = TargetLabel(target=key[0], target_hash=key[1], name=name, index=stored.index if stored else len(labels))
    path = output_directory / "targets" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"
    path.parent.mkdir(exist_ok=True)
    write_json(path, dict(label))
