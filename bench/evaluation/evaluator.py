"""Implements `bench run` and `bench.run`: validates the options, then runs each job, even if another fails."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from bench.analysis import ranking, sanity_checks
from bench.analysis.rows import Row, build_rows, get_label_key
from bench.core.config import EvaluationConfig
from bench.data.loading import load_dataset
from bench.evaluation import fit_cache, judging, planning, rounding
from bench.evaluation.job import Job
from bench.evaluation.runner import Runner
from bench.kit.batching import limit_chunk_size
from bench.plugins import file_loader, registry, suites
from bench.plugins.suites import Suite
from bench.storage import partial_files, run_directory, target_labels
from bench.storage.records import Record
from bench.utils import hashing
from bench.utils.errors import BenchError, check_usage, describe_exception
from bench.utils.files import ensure_writable_directory
from bench.utils.progress import build_progress

if TYPE_CHECKING:
    from bench.evaluation.cluster import Cluster

type Judges = Mapping[Hashable, judging.Judge | None]
"""The judge for each result of `_get_dataset_key`."""


class EvaluationResult(NamedTuple):
    """The result of `evaluate`.

    Attributes:
        rows: One ranked row for each finished run, ordered by target, by attack and by increasing eps.
        failures: One error for each job that failed.
        suite: The suite that was run, if any.
    """

    rows: list[Row]
    failures: list[BenchError]
    suite: Suite | None


@torch.inference_mode(False)  # This also overrides a caller's `no_grad`.
def evaluate(config: EvaluationConfig, *, needs_robust_accuracy: bool = False) -> EvaluationResult:
    """Validate `config` and each of its targets, then run each job.

    Args:
        config: The options of the run.
        needs_robust_accuracy: Whether to reject a run that has no bounded attack.

    Raises:
        UsageError: If an option is invalid. A job's failure is returned, not raised.
    """
    output_directory = config.output_directory
    check_usage(config.workers is None or config.scheduler is None, "pass --workers or --scheduler, not both")
    if config.workers is not None or config.scheduler is not None:
        check_usage(find_spec("distributed") is not None, "workers need Dask: uv sync --inexact --extra dask")
    file_loader.expire_loaded_files()
    suite = None if config.suite is None else suites.load_suite(config.suite)
    plans = _plan_targets(config, suite)
    jobs = [job for _, target_jobs in plans for job in target_jobs]
    check_usage(
        not needs_robust_accuracy or not all(job.is_unrestricted for job in jobs),
        "--fail-under checks robust accuracy, so it needs a bounded attack",
    )
    ensure_writable_directory(output_directory / "runs")
    partial_files.remove_stale_from_runs(output_directory)
    for job in jobs:
        fit_cache.ensure_cache_writable(job, config.refit)
    judges = _select_judges(config.judge, jobs)

    finished: list[tuple[Job, Record]] = []
    failures = []
    with fit_cache.remove_partial_files_on_exit(), _open_cluster(config, jobs[0].device) as cluster:
        for name, job in ((name, job) for name, target_jobs in plans for job in target_jobs):
            failure_key = _compute_failure_key(job)
            try:
                with build_progress() as progress, torch.autocast(job.device.type, enabled=False):
                    judge = judges[_get_dataset_key(job)]
                    runner = Runner(output_directory, judge, config.refit, cluster, progress, config.rerun)
                    record = runner.run(job, _find_max_epsilon_run(job, finished))
                    finished.append((job, record))
                    target_labels.update_label(output_directory, get_label_key(record), name)
                    with limit_chunk_size(config.batch_size):
                        _prepare_export(job, record, output_directory)
                run_directory.update_failure(output_directory, failure_key, None)
            except (Exception, SystemExit) as error:
                cause = error if isinstance(error, BenchError) else describe_exception(error)
                subject = job.label if len(plans) == 1 else f"{job.label} on {name or job.target.name}"
                failure = BenchError(f"{subject} failed: {cause}")
                failure.__cause__ = error
                failures.append(failure)
                message = f"on {job.dataset.name} {job.target.name}, {job.label} failed: {cause}"
                run_directory.update_failure(output_directory, failure_key, message)
    return EvaluationResult(_build_rows(finished, judges, output_directory), failures, suite)


def _get_dataset_key(job: Job) -> Hashable:
    """Return the properties of the dataset that its adaptation to a target can change."""
    return job.dataset.is_custom, job.dataset.shape, job.dataset.classes, job.dataset.label_map


def _select_judges(name: str | None, jobs: Sequence[Job]) -> Judges:
    has_generator = any(job.is_unrestricted for job in jobs)
    jobs_by_key = {_get_dataset_key(job): job for job in jobs}
    return {key: judging.select_judge(name, job.dataset, job.device, has_generator) for key, job in jobs_by_key.items()}


def _plan_targets(config: EvaluationConfig, suite: Suite | None) -> list[tuple[str | None, list[Job]]]:
    """Load the dataset once and validate each target, and return each target's display name and jobs."""
    targets, dataset = config.list_targets(), load_dataset(config.dataset, config.image_size)
    plans: list[tuple[str | None, list[Job]]] = []
    for name, target in targets:
        jobs = planning.plan_jobs(
            replace(config, target=target, name=None), suite, dataset, has_other_targets=len(targets) > 1
        )
        check_usage(
            all(_get_target_key(other_jobs[0]) != _get_target_key(jobs[0]) for _, other_jobs in plans),
            f"each target must be a different model, got {jobs[0].target.name} twice with the same weights and code",
        )
        plans.append((name, jobs))
    return plans


def _get_target_key(job: Job) -> tuple[str, str]:
    return job.target.name, job.target.digest


def _prepare_export(job: Job, record: Record, output_directory: Path) -> None:
    """Store what `bench export` needs from a target that it cannot load by name."""
    if not job.is_unrestricted and job.target.name not in registry.list_entry_points("targets", job.dataset.name):
        run = run_directory.get_run_directory(output_directory, record.run_id)
        rounding.store_lost_count(run, record, job.dataset, job.target.model, job.target.sample_inputs.device)


def _open_cluster(config: EvaluationConfig, device: torch.device) -> AbstractContextManager["Cluster | None"]:
    """Return the context of the cluster that `config` requests. Dask is optional, so it is imported only if needed."""
    if config.scheduler is not None:
        from bench.evaluation.cluster import connect_to_cluster

        return connect_to_cluster(config.scheduler, str(config.device))
    if config.workers is not None:
        from bench.evaluation.cluster import start_local_cluster

        return start_local_cluster(config.workers, device)
    return nullcontext()


def _compute_failure_key(job: Job) -> str:
    """Hash the request without the attack's code, so that a run after a bug fix clears the stored failure."""
    threat_model = job.threat, job.eps, job.goal, job.target_class, job.max_passes
    return hashing.hash_values(job.label, job.dataset.name, job.target.name, threat_model, job.samples, job.seed)[:12]


def _get_sweep_key(job: Job) -> tuple[object, ...]:
    """Return a key that is equal for the jobs of one attack on one target at different values of eps."""
    return _get_target_key(job), job.label, job.threat, job.goal, job.max_passes, job.eot, job.title


def _find_max_epsilon_run(job: Job, finished: Sequence[tuple[Job, Record]]) -> Record | None:
    """Return a run of the same minimum-distance attack at a larger eps, whose images `job` can reuse, or None."""
    if not job.attack.minimises:
        return None
    candidates = [
        record
        for other, record in finished
        if _get_sweep_key(other) == _get_sweep_key(job)
        and other.source_digest == job.source_digest
        and other.epsilon > job.epsilon
        and _get_fields_without_threat_model(other) == _get_fields_without_threat_model(job)
    ]
    # The latest run at that eps, because an earlier one may be of another instance with the same digests.
    return max(reversed(candidates), key=lambda record: record.epsilon, default=None)


def _get_fields_without_threat_model(job: Job) -> dict[str, object]:
    return {name: value for name, value in job.cache_key_fields.items() if name != "rules"}


def _build_rows(finished: Sequence[tuple[Job, Record]], judges: Judges, output_directory: Path) -> list[Row]:
    """Build one ranked row for each distinct run, ordered by target, by attack and by increasing eps."""
    sweep_keys = [_get_sweep_key(job) for job, _ in finished]
    ordered = sorted(finished, key=lambda pair: (sweep_keys.index(_get_sweep_key(pair[0])), pair[0].epsilon))
    rows_by_run_id = {}
    judge_names = {key: judge.name for key, judge in judges.items() if judge}
    runs = ((record, judge_names.get(_get_dataset_key(job))) for job, record in ordered)
    ordered_rows = build_rows(runs, output_directory)
    for (job, record), row in zip(ordered, ordered_rows, strict=True):
        row.label, row.title, row.published_success_rate = job.label, job.title, job.published
        rows_by_run_id[record.run_id] = row
    rows = list(rows_by_run_id.values())
    records = {record.run_id: record for _, record in finished}
    sanity_checks.apply_sanity_checks(rows, records)
    ranking.rank_rows(rows, records)
    return rows
