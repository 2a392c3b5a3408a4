"""Compares a white-box run with cheap independent attacks, whose passes are not part of the run's cost."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bench import kit
from bench.core.attack import NORMS, Batch
from bench.evaluation import scoring
from bench.evaluation.job import Job, get_default_shard_size
from bench.models.acceleration import get_search_model
from bench.models.query_counter import QueryCounter
from bench.models.repairs import apply_repairs
from bench.models.validation import GRADIENT_FREE_ATTACK
from bench.plugins.attack_loader import load_attack
from bench.storage.records import Record, unpack_mask
from bench.utils.devices import use_full_precision
from bench.utils.seeding import use_seed

MAX_GAP = 5.0
"""The percentage points by which a check may beat a run that gets no warning."""
IMAGE_COUNT = 100
"""The maximum number of a run's failures, and of its successes, that a check attacks."""
MAX_STEPS = 20
PATH_LENGTH = 2.5
"""The total length of a check's gradient steps, in units of eps."""
QUERIES_PER_STEP = 10
EPS_DEPENDENT_REPAIRS = {"interior", "finite-gradient", "straight-through-clamp", "straight-through-round"}
"""Repairs are selected at the dataset's default linf eps. These may be rejected there, yet be effective in a run."""

type _Check = Callable[[Batch], Tensor]


def annotate_record(job: Job, record: Record) -> Record:
    """Return `record`, the result of `job`, with its `repairs`, and with a `warning` if a check beats it.

    A run that succeeds on every image loses the target's masking warning, since its rate cannot be too low.
    """
    if job.attack.access != "white-box" or not job.attack.has_cost:
        return record
    warning = record.warning
    if record.successes == record.samples:
        if warning == str(job.target.masking):
            warning = None
    elif warning is None and _needs_check(job):
        warning = _run_checks(job, record)
    return replace(record, warning=warning, repairs=_format_repairs(job, record))


def _format_repairs(job: Job, record: Record) -> str | None:
    names: list[str] = [] if job.target.repairs is None else sorted(job.target.repairs.names)
    default_budget = job.attack.default_budget
    pass_count = (record.forward_passes or 0) + (record.backward_passes or 0)
    if default_budget is not None and pass_count > default_budget * record.samples * (job.eot or 1):
        names.append("extended-budget")
    return " ".join(names) or None


def _needs_check(job: Job) -> bool:
    """Return False without a norm, with a randomized target, and for a bundled target up to its default eps."""
    if job.threat not in NORMS or job.eot is not None:
        return False
    return job.target.repairs is not None or job.epsilon > job.dataset.eps.get(job.threat, 0)


def _run_checks(job: Job, record: Record) -> str | None:
    """Return a warning for the first check whose success rate exceeds that of `record` by more than `MAX_GAP`."""
    if record.outcomes is None or 100 * (record.samples - record.successes) <= MAX_GAP * record.samples:
        return None
    job = replace(job, device=job.target.sample_inputs.device)  # A cluster's device may not exist in this process.
    is_success = torch.from_numpy(unpack_mask(record.outcomes, record.samples)).to(job.device)

    def estimate_success_count(check: _Check, mask: Tensor) -> float:
        if not mask.any():
            return 0
        indices = mask.nonzero()[:, 0].cpu()
        if job.dataset.is_custom:  # Its images may be sorted by class.
            indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
        batch = job.build_batch(indices[: min(IMAGE_COUNT, get_default_shard_size(job.dataset))])
        with use_seed(job.device, job.seed, "cross-check"), use_full_precision(job.device):
            success = scoring.score_images(job.target.model, batch, check(batch), minimizes=False)["success"]
        return int(success.sum()) * int(mask.sum()) / len(batch)

    max_gain = MAX_GAP * record.samples / 100
    for description, check in _iterate_checks(job, record):
        success_count = estimate_success_count(check, ~is_success)
        if success_count <= max_gain:
            continue
        success_count += estimate_success_count(check, is_success)
        if success_count - record.successes > max_gain:
            return f"{description} succeeds on about {success_count / record.samples:.0%}, so this rate is too low"
    return None


def _iterate_checks(job: Job, record: Record) -> Iterator[tuple[str, _Check]]:
    """Yield each check with its description. None takes more gradient steps than the run took for each image."""
    steps = min(MAX_STEPS, max(1, math.ceil((record.backward_passes or 0) / record.samples / (job.eot or 1))))
    step_size = job.epsilon * min(1, PATH_LENGTH / steps)
    run_ascent = partial(kit.run_pgd, steps=steps, step_size=step_size, early_stop=True)
    loss: kit.Loss = "cw" if job.attack.uses_cross_entropy else "ce"
    yield f"a {steps}-step check with loss={loss}", partial(run_ascent, get_search_model(job.target), loss=loss)

    plain_model, repairs = get_search_model(job.target, "scores"), job.target.repairs
    if repairs is not None and (extra_names := repairs.rejected_names & EPS_DEPENDENT_REPAIRS):
        repaired_model = apply_repairs(plain_model, replace(repairs, names=repairs.names | extra_names))
        yield f"a {steps}-step check with a repaired gradient", partial(run_ascent, repaired_model, loss="cw")

    if job.threat in ("l1", "l0"):  # The gradient-free attack has no sparse proposals.
        return
    query_count = QUERIES_PER_STEP * steps
    if job.max_passes is not None:
        query_count = min(query_count, job.max_passes)
    spec = f"{GRADIENT_FREE_ATTACK}:queries={query_count}"
    yield f"a check with {spec}", partial(load_attack(spec)[1].run, QueryCounter(job.device).wrap_model(plain_model))
