"""Compares a job, or its new result, with the runs that are stored under the same digests."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.evaluation import provenance, scoring
from bench.evaluation.job import Job
from bench.evaluation.shard_store import ShardStore
from bench.evaluation.shards import Shard
from bench.storage import arrays
from bench.storage.records import Record
from bench.storage.run_directory import RunDirectory
from bench.utils import hashing
from bench.utils.seeding import use_seed

logger = logging.getLogger(__name__)


class Revision(NamedTuple):
    """The run of a job under one revision of its code.

    Attributes:
        name: The entry in the `RevisionLog`.
        digests: The digests of the run. `source` includes `name`, so that tables keep revisions in separate rows.
        run: The run's directory.
        record: The stored record, or None if the run is not finished.
        is_intact: Whether the run is finished and its arrays are readable.
    """

    name: str
    digests: dict[str, Any]
    run: RunDirectory
    record: Record | None
    is_intact: bool


def find_reusable_revision(
    job: Job, revisions: Sequence[Revision], store: ShardStore, versions: Mapping[str, str]
) -> Revision | None:
    """Return the stored run that has the result of `job`, or None if only running all of `job` can show that.

    Args:
        job: The job.
        revisions: Its revisions, the current one first.
        store: Its shards, to which a replay adds the first.
        versions: The versions of the installed packages. A run from other versions is replayed.
    """
    current = revisions[0]
    if provenance.is_provable(job) and current.record and current.record.versions == versions:
        return current if current.is_intact else None
    intact_revisions = [revision for revision in revisions if revision.is_intact]
    if not intact_revisions or provenance.list_custom_attacks(job.attack):
        return None
    with np.load(store.replay_shard(0)) as shard:
        matches = [item for item in intact_revisions if arrays.starts_with_shard(item.run.arrays_path, shard)]
    if len(matches) == 1 and len(store.paths) > 1 and _has_same_predictions(job, matches[0].run):
        return matches[0]
    return None


def _has_same_predictions(job: Job, run: RunDirectory) -> bool:
    """Return whether the target classifies the stored images of `run`, and their clean images, as it did."""
    predictions, clean_predictions = arrays.read_arrays(run.arrays_path, "predictions", "clean_predictions")
    for index, images in enumerate(arrays.iterate_images(run.arrays_path, job.shard_size)):
        indices = job.get_shard_slice(index)
        pairs = [(torch.from_numpy(images), predictions[indices])]
        if job.test is not None:
            pairs.append((job.test.take(indices)[0], clean_predictions[indices]))
        for inputs, expected in pairs:
            with use_seed(job.device, job.seed, "replay", index):
                actual = scoring.predict_classes(job.target.model, inputs.to(job.target.sample_inputs.device))
            if not np.array_equal(actual.cpu().numpy(), expected):
                return False
    return True


def _get_counts(record: Record) -> tuple[object, ...]:
    return record.outcomes, record.violations, record.clean_errors, record.forward_passes, record.backward_passes


def hash_result(record: Record, run: RunDirectory) -> str:
    """Hash the counts of `record` and the arrays of `run`."""
    return hashing.hash_values(_get_counts(record), arrays.hash_arrays(run.arrays_path))


def select_revision(
    job: Job, record: Record, staged_run: RunDirectory, revisions: Sequence[Revision]
) -> Revision | None:
    """Return the revision that has the new result, or else the current one if it has no run, or else None."""
    if provenance.is_provable(job) and not revisions[0].is_intact:
        return revisions[0]
    for revision in revisions:
        if revision.record is None or _get_counts(revision.record) != _get_counts(record):
            continue
        if not revision.is_intact or hash_result(record, revision.run) == hash_result(record, staged_run):
            return revision
    return revisions[0] if revisions[0].record is None else None


def merge_record(job: Job, record: Record, revision: Revision, previous: Revision, *, rerun: bool) -> Record:
    """Return the record to store in `revision`, given the new `record` and the `previous` current revision."""
    record = replace(record, run_id=revision.run.path.name, digests=revision.digests)
    if revision.record and revision.is_intact:
        logger.info("%s: ran again, with the same result as the stored run %s.", record.label, record.run_id)
        return replace(record, verdicts=revision.record.verdicts) if rerun else revision.record
    if revision.record and provenance.is_provable(job) and _get_counts(revision.record) == _get_counts(record):
        return revision.record  # Only its arrays were corrupt.
    if previous.record and revision.name != previous.name:
        logger.warning(
            "%s: the result differs from the stored run %s, so its code or files have changed, or it is not "
            "deterministic. That run is kept, and this one is %s.",
            *(record.label, previous.record.run_id, record.run_id),
        )
    return record


def detect_new_revision(run: RunDirectory, run_first_shard: Callable[[], Shard]) -> str | None:
    """Return the name of a new revision if the first shard of `run` has changed, and else None.

    Code that is not deterministic has not changed, so a different shard counts only if a second replay repeats it.
    """
    shard = run_first_shard()
    if arrays.starts_with_shard(run.arrays_path, shard):
        return None
    if not np.array_equal(shard["images"], run_first_shard()["images"]):
        return None
    return hashing.hash_values(run.path.name, [shard[name] for name in ("images", *arrays.OUTCOME_NAMES)])
