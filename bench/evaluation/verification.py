"""`bench verify`: rescores the images of a stored run, and compares the result with the stored scores."""

import logging
import math
import zipfile
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

from bench.analysis import ranking, sanity_checks
from bench.analysis.rows import Row, build_rows
from bench.core.attack import Batch, Threat
from bench.core.dataset import Dataset
from bench.data import snapshots
from bench.evaluation import eot, judging, scoring, threat_models
from bench.evaluation.job import get_default_shard_size, hash_target
from bench.kit.batching import limit_chunk_size
from bench.models import loading
from bench.plugins import default_judges, registry
from bench.storage import arrays, run_directory
from bench.storage.records import Record
from bench.storage.run_directory import RunDirectory
from bench.utils import devices
from bench.utils.errors import BenchError, check_usage, describe_exception
from bench.utils.progress import build_progress
from bench.utils.seeding import use_seed

logger = logging.getLogger(__name__)


MISMATCH_TOLERANCE = 0.001
"""The fraction of scores that another device's rounding may change. One mismatch is always allowed."""
MAX_PROBABILITY_DIFFERENCE = 0.5
"""The change that fresh draws may cause in an image's success probability: over 5 standard errors at 64 draws."""
MAX_STANDARD_ERRORS = 5
"""The change that fresh draws may cause in the mean number of successes."""


def verify_run(
    run_id: str, output_directory: Path, judge_name: str | None, target_input: str | nn.Module | None, device_name: str
) -> Row:
    """Check the stored scores of a run, and apply a judge to its images.

    Args:
        run_id: The run id, or a unique prefix of it.
        output_directory: The directory that contains the run.
        judge_name: The judge whose result is computed and stored. None selects the dataset's default.
        target_input: The target that the run attacked. None looks up the recorded name among the registered targets.
        device_name: The value of `--device`.

    Returns:
        The run's row under that judge.

    Raises:
        UsageError: If the run does not exist, or attacked another target.
        BenchError: If the stored arrays are corrupt or do not match the record.
    """
    run = run_directory.find_run(output_directory.expanduser(), run_id)
    with FileLock(run.lock_path), build_progress() as progress:
        record = run.read_record()
        dataset, device = snapshots.load_run_dataset(run, record), devices.select_device(device_name)
        check_usage(
            not dataset.is_custom or judge_name != default_judges.TRAINED_JUDGE,
            f"the run has no copy of the training images: repeat its `bench run` command with --judge {judge_name}",
        )
        judge = judging.select_judge(judge_name, dataset, device, record.is_unrestricted)
        model = load_recorded_model(record, target_input, dataset, device)
        threat = threat_models.load_recorded_threat_model(record.threat)
        try:
            with limit_chunk_size(record.batch_size):
                _check_scores(run, record, threat, dataset, model, device)
        except (EOFError, FileNotFoundError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise BenchError(
                f"{run.arrays_path} is corrupt ({describe_exception(error)}); delete the run's directory"
            ) from error
        if judge:
            record = judge.score_run(run, record, progress)
    # The run has no copy of a user's training images, so the result of a judge that is trained on them is kept.
    judge_name = judge.name if judge else default_judges.select_stored_judge(record.verdicts)
    (row,) = build_rows([(record, judge_name)], output_directory.expanduser())
    sanity_checks.apply_sanity_checks([row], {record.run_id: record})
    ranking.rank_rows([row], {record.run_id: record})
    return row


def load_recorded_model(
    record: Record, spec: str | nn.Module | None, dataset: Dataset, device: torch.device
) -> nn.Module | None:
    """Return the model that `record` attacked, or None if `spec` is None and no registered target matches."""
    registered_names = {*registry.list_entry_points("targets", dataset.name), *registry.list_entry_points("targets")}
    if spec is not None or record.target in registered_names:
        # The copy of a user's dataset has only the run's images, which may be too few to validate the accuracy.
        target_input, validate = record.target if spec is None else spec, not dataset.is_custom
        target = loading.load_target(target_input, dataset, device, record.eot, validate=validate)
        if record.digests["target"] in (hash_target(target.digest, dataset), target.verbatim_digest):
            return target.model
        check_usage(spec is None, f"{target.name} is not the model that this run attacked: its weights or code differ")
    logger.warning("The target %s is not available, so the scores are not verified; pass --target.", record.target)
    return None


def _check_scores(
    run: RunDirectory, record: Record, threat: Threat, dataset: Dataset, model: nn.Module | None, device: torch.device
) -> None:
    """Check the counts in `record` against the arrays of `run`, and the arrays against `model` if there is one."""
    labels, targets, success, violation = map(
        torch.from_numpy, arrays.read_arrays(run.arrays_path, "labels", "targets", "success", "violation")
    )
    draw_successes = None if record.eot is None else eot.count_draws(run, "success_draws")
    stored_counts = record.samples, record.successes, record.draw_successes
    if (len(success), int(success.sum()), draw_successes) != stored_counts:
        raise BenchError(f"the counts in {run.record_path} do not match {run.arrays_path.name}")
    if model is None:
        return
    test = None
    if not record.is_unrestricted:
        test = dataset.load_test_subset(record.samples, record.target_class)
        if dataset.hash_split(test) != record.digests["data"]:
            raise BenchError(f"the {dataset.name} test images differ from those that this run attacked")
    score = scoring.score_images if record.eot is None else eot.score_draws
    chunk_size = get_default_shard_size(dataset)
    outcomes, violations = [], []  # Not tensors: small ones between the images would fragment the heap.
    for index, images in enumerate(arrays.iterate_images(run.arrays_path, chunk_size)):
        indices = slice(index * chunk_size, (index + 1) * chunk_size)
        batch = Batch(
            images=None if test is None else test.take(indices)[0].to(device),
            labels=(labels if test is None else test.labels)[indices].to(device),
            targets=targets[indices].to(device) if record.goal == "targeted" else None,
            eps=record.eps,
            norm=threat,
            dataset=dataset,
        )
        with use_seed(device, record.seed, "verification", index):
            scores = score(model, batch, images, minimizes=False)
        outcomes += scores["success" if record.eot is None else "success_draws"].tolist()
        violations += scores["violation"].tolist()
    rescored, is_replaced = torch.tensor(outcomes), torch.tensor(violations) | violation
    if record.is_unrestricted:
        rescored[is_replaced] = False
    if record.eot is None:
        # Before format 5, a replaced image is a failure even if the clean image meets the goal.
        mismatch_count = int(((rescored != success) & (success | ~is_replaced)).sum())
    else:
        mismatch_count = _compare_draws(run, record, rescored)
    if mismatch_count > max(1, MISMATCH_TOLERANCE * record.samples):
        raise BenchError(
            f"{mismatch_count:,} of the {record.samples:,} stored scores of {record.run_id} do not match its images"
        )
    logger.info(
        "Rescoring confirms %s of the %s stored scores.", f"{record.samples - mismatch_count:,}", f"{record.samples:,}"
    )


def _compare_draws(run: RunDirectory, record: Record, fresh_draws: Tensor) -> int:
    """Return the number of images whose stored success probability differs from that in `fresh_draws`.

    Raises:
        BenchError: If the mean number of successes differs by more than the noise of the draws.
    """
    stored = torch.from_numpy(arrays.read_arrays(run.arrays_path, "success_draws")[0]).float()
    fresh = fresh_draws.float()
    stored_mean, fresh_mean = (float(draws.sum(0).mean()) for draws in (stored, fresh))
    standard_error = math.sqrt(sum(float(draws.sum(0).var()) / draws.shape[1] for draws in (stored, fresh)))
    if abs(stored_mean - fresh_mean) > MAX_STANDARD_ERRORS * standard_error + max(1, MISMATCH_TOLERANCE * len(fresh)):
        raise BenchError(
            f"the stored scores of {record.run_id} do not match its images: they have a mean of {stored_mean:.1f} "
            f"successes, but fresh draws have {fresh_mean:.1f}"
        )
    return int(((stored.mean(1) - fresh.mean(1)).abs() > MAX_PROBABILITY_DIFFERENCE).sum())
