"""Runs or resumes one job: fits the attack, runs the shards, stores the record and applies the judge."""

import logging
import math
import platform
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from filelock import FileLock
from rich.progress import Progress

from bench.analysis import class_pairs
from bench.data import snapshots
from bench.evaluation import cross_check, eot, fit_cache, provenance, reuse, shards
from bench.evaluation.job import Job, hash_target
from bench.evaluation.judging import Judge
from bench.evaluation.shard_store import ShardStore
from bench.kit.batching import limit_chunk_size
from bench.plugins import specs
from bench.storage import arrays, records, run_directory
from bench.storage.records import Record
from bench.storage.revisions import FIRST_REVISION, RevisionLog
from bench.storage.run_directory import RunDirectory
from bench.utils import hashing
from bench.utils.errors import BenchError
from bench.utils.files import remove_partial_files

if TYPE_CHECKING:
    from bench.evaluation.cluster import Cluster

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    """Runs jobs and stores their results.

    Attributes:
        output_directory: The directory that contains `runs`.
        judge: The judge to apply to each run, if any.
        refit: Whether to ignore cached and bundled fits.
        cluster: The workers that run the shards, or None to run them in this process.
        progress: The progress display.
        rerun: Whether to run a job again even if its run is stored.
    """

    output_directory: Path
    judge: Judge | None
    refit: bool
    cluster: "Cluster | None"
    progress: Progress
    rerun: bool = False

    def run(self, job: Job, max_epsilon_run: Record | None = None) -> Record:
        """Run `job`, or resume or reuse a stored run with the same id.

        A finished run is reused unchecked only if all of its code is built in. A user's attack runs again. With any
        other code of a user, the first shard is replayed and all stored images are classified again. A result that
        differs from the stored one gets a new id, and both are kept.

        Args:
            job: The job to run.
            max_epsilon_run: A run of the same minimum-distance attack at a larger eps. Its images are rescored instead.

        Returns:
            The stored record, with the judge's result.
        """
        try:
            with limit_chunk_size(job.batch_size):
                return self._run_job(job, max_epsilon_run)
        except torch.OutOfMemoryError as error:
            raise BenchError(f"{job.device} ran out of memory; pass a --batch-size below {job.shard_size}") from error

    def _run_job(self, job: Job, max_epsilon_run: Record | None) -> Record:
        state, fit_metadata = None, None
        if max_epsilon_run is not None:
            fit_metadata = max_epsilon_run.fit
        elif fit := fit_cache.load_or_fit(job, self.refit, self.progress):
            state, fit_metadata = fit.tensors, fit.metadata
        if self.cluster:
            job = replace(job, device=self.cluster.device)
        digests = _compute_digests(job, fit_metadata, max_epsilon_run)
        log = RevisionLog(self.output_directory, _compute_revision_key(job, digests))
        # The directory of the first revision has the lock and the shards of all revisions.
        first_run = run_directory.get_run_directory(
            self.output_directory, _compute_run_id(job, digests, max_epsilon_run)
        )
        first_run.path.mkdir(parents=True, exist_ok=True)
        store = ShardStore(
            job, first_run.shards_directory, partial(self._run_shards, job, state, max_epsilon_run), self.progress
        )
        open_revision = partial(self._open_revision, job, digests, max_epsilon_run)
        is_provable = provenance.is_provable(job)
        with FileLock(first_run.lock_path):
            revisions = [open_revision(name) for name in log.read_revisions()]
            is_new = max_epsilon_run is None and revisions[0].record is None
            if is_new and not is_provable and (name := self._replay_other_seed(job, digests, state, log)):
                revisions = [open_revision(name), *revisions]
            if self.rerun:
                store.start_rerun()
            store.remove_invalid_shards(replay=not is_provable)
            versions = _get_versions(job.attack.backend)
            staged_run = RunDirectory(store.directory)
            revision = None if self.rerun else reuse.find_reusable_revision(job, revisions, store, versions)
            is_reused = revision is not None
            if revision and revision.record:
                record = revision.record
                logger.info("%s: reusing the finished run %s.", job.label, record.run_id)
            else:
                cost = store.complete_shards(staged_run.arrays_path)
                record = _build_record(job, staged_run, fit_metadata, digests, cost)
                revision = reuse.select_revision(job, record, staged_run, revisions)
                revision = revision or open_revision(reuse.hash_result(record, staged_run))
                record = reuse.merge_record(job, record, revision, revisions[0], rerun=self.rerun)
            if not (is_provable and is_reused):
                record = cross_check.annotate_record(job, replace(record, warning=job.warning))
            run = revision.run
            run.path.mkdir(exist_ok=True)
            with nullcontext() if run == first_run else FileLock(run.lock_path):
                if revision.name != log.read_revisions()[0] or not is_provable:
                    log.set_current(revision.name, job.seed)
                if not revision.is_intact:
                    staged_run.arrays_path.replace(run.arrays_path)
                if record != revision.record:
                    run.write_record(record)
                store.remove_shards()
                if self.judge:
                    judge_run = self.judge.score_run if self.rerun else self.judge.ensure_result
                    record = judge_run(run, record, self.progress)
                remove_partial_files(run.path)
            return record

    def _open_revision(
        self, job: Job, digests: dict[str, Any], max_epsilon_run: Record | None, name: str
    ) -> reuse.Revision:
        """Read the run of `job` under the revision `name`, and check its arrays."""
        if name != FIRST_REVISION:
            digests = digests | {"source": hashing.hash_values(digests["source"], name)}
        run = run_directory.get_run_directory(self.output_directory, _compute_run_id(job, digests, max_epsilon_run))
        record = run.read_record() if run.record_path.exists() else None
        return reuse.Revision(name, digests, run, record, record is not None and arrays.check_intact(run.arrays_path))

    def _replay_other_seed(
        self, job: Job, digests: dict[str, Any], state: shards.State, log: RevisionLog
    ) -> str | None:
        """Return a new revision if the code has changed since its latest run at another seed, and else None."""
        seed = log.read_seed()
        if seed is None or seed == job.seed:
            return None
        other_job = replace(job, seed=seed)
        other = self._open_revision(other_job, digests, None, log.read_revisions()[0])
        if not other.is_intact:
            return None
        name = reuse.detect_new_revision(other.run, lambda: dict(self._run_shards(other_job, state, None, [0]))[0])
        if name:
            logger.warning(
                "%s: the code has changed since %s, so it is a separate row.", job.label, other.run.path.name
            )
        return name

    def _run_shards(
        self, job: Job, state: shards.State, max_epsilon_run: Record | None, indices: Sequence[int]
    ) -> Iterable[tuple[int, shards.Shard]]:
        """Compute the shards `indices` of `job`, and yield the index and the result of each."""
        if max_epsilon_run:
            source_run = run_directory.get_run_directory(self.output_directory, max_epsilon_run.run_id)
            return shards.rescore_shards(job, indices, source_run)
        if self.cluster:
            return self.cluster.run_shards(job, indices, state)
        return ((index, shards.run_shard(job, index, state)) for index in indices)


def _compute_digests(job: Job, fit_metadata: dict[str, Any] | None, max_epsilon_run: Record | None) -> dict[str, Any]:
    """Return the hashes of the inputs of `job`, by name."""
    if max_epsilon_run:
        return dict(max_epsilon_run.digests)
    assets_digest = job.cache_key_fields["assets"]
    if undeclared_digest := provenance.hash_undeclared_assets(job.attack):
        assets_digest = hashing.hash_values(assets_digest, undeclared_digest)
    return {
        "target": hash_target(job.target.digest, job.dataset),
        "data": None if job.test is None else job.dataset.hash_split(job.test),
        "source": job.source_digest,
        "fit": fit_metadata["digest"] if fit_metadata else None,
        "assets": assets_digest,
    }


def _compute_revision_key(job: Job, digests: dict[str, Any]) -> str:
    """Hash what the runs of `job` at all seeds have in common."""
    return hashing.hash_values(job.target.name, job.cache_key_fields, digests, job.samples, job.max_passes, job.eot)[
        :12
    ]


def _compute_run_id(job: Job, digests: dict[str, Any], max_epsilon_run: Record | None) -> str:
    """Hash everything that affects the images of `job`."""
    values = [job.target.name, job.cache_key_fields, digests, job.samples, job.seed, job.device.type, job.shard_size]
    if job.max_passes is not None or max_epsilon_run is not None:
        values += [job.max_passes, None if max_epsilon_run is None else max_epsilon_run.run_id]
    if job.dataset.is_custom:
        values.append(job.dataset.classes)  # The record stores these names.
    return f"r{hashing.hash_values(*values)[:11]}"  # The letter keeps spreadsheets from parsing the id as a number.


def _get_versions(backend: str) -> dict[str, str]:
    versions = {"bench": version("bench"), "torch": str(torch.__version__), "python": platform.python_version()}
    with suppress(PackageNotFoundError):
        versions[backend] = version(backend)
    return versions


def _build_record(
    job: Job, run: RunDirectory, fit_metadata: dict[str, Any] | None, digests: dict[str, Any], cost: dict[str, float]
) -> Record:
    labels, clean_predictions, success, violation, distance = arrays.read_arrays(
        run.arrays_path, "labels", "clean_predictions", "success", "violation", "distance"
    )
    median = float(np.median(distance))
    class_count = len(job.dataset.classes)
    has_pair_counts = class_count <= records.MAX_PAIR_CLASS_COUNT
    return Record(
        run_id=run.path.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        dataset=job.dataset.name,
        target=job.target.name,
        attack=job.name,
        label=job.label,
        settings=specs.format_settings(specs.get_settings(job.attack)),
        backend=job.attack.backend,
        family=job.attack.family,
        access=job.attack.access,
        threat=job.threat,
        eps=job.eps,
        goal=job.goal,
        samples=job.samples,
        seed=job.seed,
        device=str(job.device),
        digests=digests,
        versions=_get_versions(job.attack.backend),
        fit=fit_metadata,
        successes=int(success.sum()),
        violations=int(violation.sum()),
        clean_errors=None if (clean_predictions < 0).any() else int((clean_predictions != labels).sum()),
        median_distance=median if job.attack.minimises and math.isfinite(median) else None,
        forward_passes=int(cost["forward"]) if job.attack.has_cost else None,
        backward_passes=int(cost["backward"]) if job.attack.has_cost else None,
        attack_seconds=float(cost["seconds"]) if job.attack.has_cost else None,
        target_class=None if job.target_class is None else job.dataset.classes[job.target_class],
        warning=job.warning,
        max_passes=job.max_passes,
        eot=job.eot,
        draw_successes=eot.count_draws(run, "success_draws") if job.eot else None,
        draw_clean_errors=eot.count_draws(run, "clean_error_draws") if job.eot and clean_predictions[0] >= 0 else None,
        outcomes=records.pack_mask(success),
        clean_outcomes=records.pack_mask(clean_predictions == labels),
        minimizes=job.attack.minimises,
        pair_samples=class_pairs.count_attempts(run, class_count) if has_pair_counts else None,
        pair_successes=class_pairs.count_successes(run, class_count) if has_pair_counts else None,
        batch_size=job.shard_size,
        custom_dataset=snapshots.describe_dataset(job.dataset),
    )
