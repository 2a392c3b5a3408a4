"""`--eot`: prepares an attack on a randomized target, and scores its images over fresh draws."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bench import kit
from bench.core.attack import Batch
from bench.evaluation import scoring
from bench.evaluation.job import Job
from bench.kit.batching import Model
from bench.models.acceleration import get_search_model
from bench.storage import arrays
from bench.storage.run_directory import RunDirectory
from bench.utils.devices import use_full_precision
from bench.utils.seeding import use_seed

DRAW_COUNT = 64
"""The number of single passes with which each image is scored."""
CALIBRATION_DRAW_COUNT = 16
REQUIRED_MARGIN_STDS = 4
"""`Batch.required_margin`, in standard deviations of the margin of one pass."""
GOLDEN_RATIO = (1 + 5**0.5) / 2


def get_seeded_search_model(job: Job) -> Model:
    """Return the search model of `job`. It is built under a fixed seed, so every worker selects the same rewrites."""
    with use_seed(job.device, "search model"):
        return get_search_model(job.target, job.attack.access)


def adapt_batch(job: Job, search_model: Model, batch: Batch) -> Batch:
    """Return `batch` with `max_passes` in averaged calls, and with the `required_margin` of `search_model`."""
    if job.eot is None:
        return batch
    if batch.max_passes is not None:
        batch = replace(batch, max_passes=batch.max_passes // job.eot)
    if job.attack.access in ("decisions", "none"):  # The attack's margins are not those of `search_model`.
        return batch
    images = batch.images
    if images is None:
        images = job.dataset.load("test").take(torch.arange(len(batch)) % job.dataset.test_size)[0].to(job.device)
    with use_seed(job.device, job.seed, "calibration"), use_full_precision(job.device):
        margins = torch.stack([kit.evaluate_margin(search_model, images, batch) for _ in range(CALIBRATION_DRAW_COUNT)])
    std = margins.var(0).nanmean().sqrt().nan_to_num(0, 0)
    return replace(batch, required_margin=REQUIRED_MARGIN_STDS * float(std))


def score_draws(model: nn.Module, batch: Batch, candidates: object, *, minimizes: bool) -> dict[str, Tensor]:
    """Score `candidates` with `DRAW_COUNT` single passes of `model`.

    Returns:
        The arrays of `scoring.score_images` at one draw for each image, and `success_draws`, with a column per draw.
    """
    draws = []
    for _ in range(DRAW_COUNT):
        draw = scoring.score_images(model, batch, candidates, minimizes=minimizes)
        del draw["images"]
        draws.append(draw)
    stacked = {name: torch.stack([draw[name] for draw in draws], 1) for name in draws[0]}
    draw_indices = _select_draws(stacked["success"])
    scores = {name: tensor.gather(1, draw_indices)[:, 0] for name, tensor in stacked.items()}
    images = scoring.enforce_threat_model(batch, candidates, minimizes=minimizes)[0]
    return {"images": images} | scores | {"success_draws": stacked["success"]}


def score_clean_draws(model: nn.Module, batch: Batch, clean_images: Tensor) -> dict[str, Tensor]:
    """Return `clean_predictions` at one draw for each image, and `clean_error_draws`, with a column per draw."""
    predictions = torch.stack([scoring.predict_classes(model, clean_images) for _ in range(DRAW_COUNT)], 1)
    is_error = predictions != batch.labels[:, None]
    return {"clean_predictions": predictions.gather(1, _select_draws(is_error))[:, 0], "clean_error_draws": is_error}


def _select_draws(outcomes: Tensor) -> Tensor:
    """Return a column with the index of one draw for each image: the quantile of its `outcomes` that its index fixes.

    The quantiles are uniform, so counts are unbiased. They are equal in all runs, so the union of two runs' successes
    estimates the better attack on each image, not the better of two draws.
    """
    quantiles = torch.arange(1, len(outcomes) + 1, dtype=torch.float64) * GOLDEN_RATIO % 1
    ranks = (quantiles * outcomes.shape[1]).long().to(outcomes.device)
    return outcomes.byte().argsort(dim=1, stable=True).gather(1, ranks[:, None])


def count_draws(run: RunDirectory, name: str) -> list[int]:
    """Return the number of true values in each draw of the array `name` of `run`."""
    counts: list[int] = arrays.read_arrays(run.arrays_path, name)[0].sum(0).tolist()
    return counts
