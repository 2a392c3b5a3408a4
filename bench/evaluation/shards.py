"""Computes one shard, in this process or on a worker: runs the attack, counts its cost and scores its images."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.attack import Batch
from bench.evaluation import eot, scoring
from bench.evaluation.job import Job
from bench.evaluation.query_budget import QueryBudget, QueryBudgetExceeded
from bench.models.query_counter import QueryCounter
from bench.models.randomness import average_passes
from bench.storage.arrays import OUTCOME_NAMES, Array, iterate_images, read_arrays
from bench.storage.run_directory import RunDirectory
from bench.utils.devices import use_full_precision
from bench.utils.seeding import use_seed

State = dict[str, Tensor] | None
"""The fitted tensors of an attack, or None if it does not learn."""
Shard = dict[str, Any]
"""The arrays of `examples.npz`, and the scalars in `COST_NAMES`."""

COST_NAMES = ("forward", "backward", "seconds")


def run_shard(job: Job, shard_index: int, state: State) -> Shard:
    """Attack and score the shard `shard_index` of `job`, with the fitted tensors in `state`."""
    indices = job.get_shard_slice(shard_index)
    search_model = eot.get_seeded_search_model(job)
    batch = job.build_batch(indices)
    # A separate copy, which the attack may modify.
    attack_batch = eot.adapt_batch(job, search_model, job.build_batch(indices, state))
    model = average_passes(search_model, job.eot)
    budget = None
    if job.max_passes is not None:
        total_passes = job.max_passes * len(batch) // (job.eot or 1)
        budget_batch = replace(batch, required_margin=attack_batch.required_margin)
        budget = QueryBudget(model, budget_batch, total_passes, job.attack.minimises)
        model = budget
    with use_seed(job.device, job.seed, "shard", shard_index), use_full_precision(job.device):
        counter = QueryCounter(job.device)
        try:
            candidates = job.attack.run(counter.wrap_model(model, job.attack.access, job.eot), attack_batch)
        except QueryBudgetExceeded:
            assert budget is not None
            candidates = budget.best_images
        cost = counter.state_dict()

    clean_images = batch.images
    if batch.is_unrestricted:
        # The attack's seed, so that the baseline is generated from the same noise.
        with use_seed(job.device, job.seed, "shard", shard_index), use_full_precision(job.device):
            baseline_images = job.attack.baseline(job.build_batch(indices, state))
        if baseline_images is not None:
            clean_images, _ = scoring.sanitize_images(batch, baseline_images)
    return _score_shard(job, shard_index, batch, candidates, clean_images) | cost


def _score_shard(
    job: Job, shard_index: int, batch: Batch, candidates: object, clean_images: Tensor | None
) -> dict[str, Array]:
    """Return the arrays of a shard. `clean_images` is None for a generator without a baseline."""
    model = job.target.model
    score = scoring.score_images if job.eot is None else eot.score_draws
    # The draws are independent of the attack's, and equal for the adversarial and the clean images.
    with use_seed(job.device, job.seed, "scoring", shard_index):
        arrays = score(model, batch, candidates, minimizes=job.attack.minimises)
    with use_seed(job.device, job.seed, "scoring", shard_index):
        if clean_images is None:
            arrays["clean_predictions"] = torch.full_like(batch.labels, -1)
        elif job.eot is None:
            arrays["clean_predictions"] = scoring.predict_classes(model, clean_images)
        else:
            arrays |= eot.score_clean_draws(model, batch, clean_images)
    return {name: tensor.cpu().numpy() for name, tensor in arrays.items()}


def rescore_shards(job: Job, indices: Iterable[int], source_run: RunDirectory) -> Iterator[tuple[int, Shard]]:
    """Derive the shards of a minimum-distance attack from its run at a larger eps.

    Args:
        job: The job at the smaller eps.
        indices: The indices of the shards to derive.
        source_run: The finished run at the larger eps.

    Yields:
        The index and the result of each shard. Shard 0 has the total cost of `source_run`, and the others have none.
    """
    record, requested_indices = source_run.read_record(), set(indices)
    arrays = dict(zip(OUTCOME_NAMES, read_arrays(source_run.arrays_path, *OUTCOME_NAMES), strict=True))
    arrays["success"] = scoring.is_within_epsilon(torch.from_numpy(arrays["distance"]), job.epsilon).numpy()
    clean_predictions, targets = arrays["clean_predictions"], arrays["targets"]
    is_clean_success = np.where(targets < 0, clean_predictions != arrays["labels"], clean_predictions == targets)
    is_clean_success &= ~arrays["success"] & np.isfinite(arrays["distance"])
    arrays["success"] |= is_clean_success
    arrays["predictions"] = np.where(is_clean_success, clean_predictions, arrays["predictions"])
    local_job = replace(job, device=job.target.sample_inputs.device)  # `job.device` may exist only on the workers.
    total_cost = record.forward_passes, record.backward_passes, record.attack_seconds
    for index, images in enumerate(iterate_images(source_run.arrays_path, job.shard_size)):
        if index in requested_indices:
            shard = {"images": images} | {name: array[job.get_shard_slice(index)] for name, array in arrays.items()}
            if job.eot is not None:
                batch = local_job.build_batch(job.get_shard_slice(index))
                shard = _score_shard(local_job, index, batch, images, batch.images) | {"violation": shard["violation"]}
            cost = total_cost if index == 0 else (0, 0, 0)
            yield index, shard | dict(zip(COST_NAMES, cost, strict=True))
