"""Fits an attack that learns, or loads its cached or bundled fit."""

import itertools
import json
import logging
import reprlib
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors
import torch
from filelock import FileLock
from rich.progress import Progress
from torch import Tensor

from bench.core.attack import Attack, FitContext
from bench.core.recipe import remove_checkpoints
from bench.core.replay import TrainingReplay
from bench.core.target import Target
from bench.evaluation import fingerprints, provenance
from bench.evaluation.fingerprints import Fingerprint
from bench.evaluation.job import Job
from bench.models.acceleration import get_search_model
from bench.models.query_counter import QueryCounter
from bench.models.randomness import average_passes
from bench.plugins import specs
from bench.storage import partial_files
from bench.storage.migrations import migrate_fit_name, migrate_fit_tensors
from bench.utils import hashing, weights
from bench.utils.errors import BenchError
from bench.utils.files import ensure_writable_directory, get_data_directory
from bench.utils.seeding import use_seed

logger = logging.getLogger(__name__)


FIT_FORMAT = 1
REPLAY_SEED = 0
"""The seed of every replay, because a cached fit serves all seeds."""


@dataclass(frozen=True)
class Fit:
    """The trained state of an attack.

    Attributes:
        tensors: The tensors that `Attack.fit` returned.
        metadata: The settings, the cost and the digest of the fit.
    """

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def _get_fit_job(job: Job) -> Job:
    """Return `job` with the goal of its fit."""
    goal = job.attack.get_fit_goal(job.goal)
    return job if goal == job.goal else replace(job, goal=goal)


def _build_file_name(job: Job, *, verbatim: bool = False) -> str:
    """Return the fit's file name. With `verbatim`, comments in a user's model or generator count, as in 0.1.0."""
    key_fields = job.cache_key_fields
    if verbatim:
        assets_digest = hashing.hash_assets(job.attack.assets(job.dataset), verbatim=True)
        key_fields = key_fields | {"assets": assets_digest, "target": job.target.verbatim_digest or job.target.digest}
    key = hashing.hash_values(key_fields, job.attack.version or job.source_digest)
    return f"{'custom' if job.dataset.is_custom else job.dataset.name}-{key[:20]}.safetensors"


def _find_fit(job: Job, cache_directory: Path) -> Path | None:
    """Return the path of the cached fit of `job`, or else of its bundled fit, or None."""
    name, former_name = _build_file_name(job), _build_file_name(job, verbatim=True)
    cached_path = migrate_fit_name(cache_directory / former_name, cache_directory / name)
    if cached_path is not None:
        return cached_path
    if job.attack.shipped_fits is None:
        return None
    paths = (job.attack.shipped_fits / candidate for candidate in (name, former_name))
    return next(filter(Path.is_file, paths), None)


def _select_path(first_path: Path, fingerprint: Fingerprint) -> Path:
    """Return the first of the paths under one cache key that has `fingerprint` or has none."""
    if fingerprint.is_empty:
        return first_path
    other_paths = (first_path.with_stem(f"{first_path.stem}-{index}") for index in itertools.count(1))
    return next(
        path
        for path in itertools.chain([first_path], other_paths)
        if not fingerprints.get_fingerprint_path(path).exists() or fingerprints.has_fingerprint(path, fingerprint)
    )


def _find_matching_fit(job: Job, cache_directory: Path, fingerprint: Fingerprint) -> Path | None:
    """Like `_find_fit`, but skip the cached fits that have another fingerprint. A fit that has none gets this one."""
    first_path = _find_fit(job, cache_directory)
    if fingerprint.is_empty or (first_path and first_path.parent == job.attack.shipped_fits):
        return first_path
    path = _select_path(first_path or cache_directory / _build_file_name(job), fingerprint)
    if not path.is_file():
        return None
    if not fingerprints.get_fingerprint_path(path).exists():
        logger.warning("%s: %s has no fingerprint. If your code has changed since, pass --refit.", job.label, path)
        with suppress(OSError):  # The cache may be read-only.
            fingerprints.write_fingerprint(path, fingerprint)
    return path


def _compute_fingerprint(job: Job, progress: Progress) -> tuple[Fingerprint, Fit | None]:
    """Measure the user's code that the fit of `job` depends on.

    An attack's `version` declares that its code is unchanged, so only an attack without one is replayed.

    Returns:
        The fingerprint, and the fit itself if a replay has computed all of it.
    """
    digests, fits = {}, []
    if assets_digest := provenance.hash_undeclared_assets(job.attack):
        digests["assets"] = assets_digest
    if provenance.has_custom_dataset(job):
        with suppress(Exception):  # A dataset without a training split serves the attacks that need none.
            digests["data"] = fingerprints.hash_training_data(job.dataset)
    replay = TrainingReplay()
    is_unversioned = any(attack.version is None for attack in provenance.list_custom_attacks(job.attack))
    if is_unversioned or provenance.has_custom_network(job):
        logger.info("%s: replaying the fit to identify its code.", job.label)
        with TemporaryDirectory() as directory:

            def train() -> dict[str, Tensor]:
                replay_job, checkpoint = replace(job, seed=REPLAY_SEED), Path(directory) / "checkpoint"
                fits.append(_call_fit(replay_job, checkpoint, False, progress, replay))
                return fits[0].tensors

            digests["replay"] = replay.compute_digest(train, job.device)
    models = [fingerprints.measure_model(target, job.dataset) for target in provenance.list_custom_models(job)]
    is_complete = bool(fits) and not replay.has_skipped_steps and job.seed == REPLAY_SEED
    return Fingerprint(models, digests), fits[0] if is_complete else None


def remove_partial_files_on_exit() -> AbstractContextManager[None]:
    """Return a context that removes the temporary files of killed commands from the fit cache."""
    return partial_files.remove_stale_on_exit(_get_cache_directory(), "*.lock")


def _get_cache_directory() -> Path:
    return get_data_directory() / "fits"


def ensure_cache_writable(job: Job, refit: bool) -> None:
    """Check that the fit cache is writable if `job` needs a new fit, before any long computation.

    Raises:
        UsageError: If the cache directory cannot be written.
    """
    if job.attack.learns and (refit or not _find_fit(_get_fit_job(job), _get_cache_directory())):
        ensure_writable_directory(_get_cache_directory())


def load_or_fit(job: Job, refit: bool, progress: Progress, cache: Path | None = None) -> Fit | None:
    """Load the fit of `job`, and compute it first if necessary.

    A fit that depends on a user's code is loaded only if that code has the fingerprint that is stored with the fit.

    Args:
        job: The attack, its target and its threat model.
        refit: Whether to ignore cached and bundled fits.
        progress: The progress display.
        cache: The cache directory. None selects `fits` in the data directory.

    Returns:
        The fit, on `job.device`, or None if the attack does not learn.

    Raises:
        BenchError: If the stored fit is unreadable, or `Attack.fit` returns anything but a dict of tensors.
    """
    if not job.attack.learns:
        return None
    job = _get_fit_job(job)
    cache_directory = _get_cache_directory() if cache is None else cache
    fingerprint, replayed_fit = _compute_fingerprint(job, progress)
    path = None if refit else _find_matching_fit(job, cache_directory, fingerprint)
    if path is None:
        first_path = cache_directory / _build_file_name(job)
        with FileLock(first_path.with_suffix(".lock")):
            path = _select_path(first_path, fingerprint)
            if refit or not path.exists():  # Another process may have written it while this one waited for the lock.
                if path != first_path:
                    logger.info("%s: the fit %s is for code that behaves differently.", job.label, first_path)
                if not fingerprint.is_empty:  # Written first, because it also identifies the checkpoints.
                    fingerprints.write_fingerprint(path, fingerprint)
                _compute_fit(job, path, refit, progress, replayed_fit)
    else:
        origin = "bundled fit" if path.parent == job.attack.shipped_fits else f"fit cached in {path}"
        logger.info("%s: using the %s; --refit computes a new one.", job.label, origin)
    return _read_fit(path, job.device)


def _compute_fit(job: Job, path: Path, refit: bool, progress: Progress, replayed_fit: Fit | None) -> None:
    """Write `replayed_fit`, or else a new fit, to `path`, and delete the checkpoints."""
    logger.info("%s: fitting to %s. If interrupted, run the same command to resume.", job.label, job.target.name)
    checkpoint = path.with_name(f"{path.stem}-{hashing.hash_values(job.seed, job.source_digest)[:8]}.checkpoint")
    fit = replayed_fit or _call_fit(job, checkpoint, refit, progress)
    weights.write_tensors(path, fit.tensors, {"facts": json.dumps(fit.metadata)})
    remove_checkpoints(checkpoint)


def _call_fit(job: Job, checkpoint: Path, refit: bool, progress: Progress, replay: TrainingReplay | None = None) -> Fit:
    """Call `Attack.fit`. The fits to surrogates are cached beside `checkpoint`, or are part of `replay`."""
    counter = QueryCounter(job.device)

    def fit_against(name: str, attack: Attack, target: Target) -> dict[str, Tensor]:
        """Fit `attack` to a surrogate. Its passes are not the target's, but its time counts, even if it was cached."""
        cost = counter.state_dict()
        surrogate_job = replace(job, name=name, label=name, attack=attack, target=target, eot=None)
        if replay and attack.learns:
            fit: Fit | None = _call_fit(surrogate_job, checkpoint, refit, progress, replay)
        else:
            fit = load_or_fit(surrogate_job, refit, progress, checkpoint.parent)
        if fit is not None:
            cost["seconds"] += fit.metadata["seconds"]
        counter.load_state_dict(cost)
        return {} if fit is None else fit.tensors

    context = FitContext(
        dataset=job.dataset,
        device=job.device,
        seed=job.seed,
        progress=progress,
        checkpoint=checkpoint,
        counters={"meter": counter},
        replay=replay,
        threat=job.threat,
        eps=job.eps,
        goal=job.goal,
        target_class=job.target_class,
        fit_against=fit_against,
    )
    with use_seed(job.device, job.seed, "fit"):
        model = average_passes(get_search_model(job.target, job.attack.access), job.eot)
        tensors = job.attack.fit(counter.wrap_model(model, job.attack.access, job.eot), context)
    if not hasattr(tensors, "items") or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise BenchError(
            f"fit must return a dict of tensors, such as a module's state_dict(), got {reprlib.repr(tensors)}"
        )
    metadata = {
        "format": FIT_FORMAT,
        "attack": job.name,
        "settings": specs.format_settings(specs.get_settings(job.attack)),
        "target": job.target.name,
        "goal": job.goal,
        "seed": job.seed,
        "device": str(job.device),
        "threads": torch.get_num_threads(),
        **counter.state_dict(),
    }
    return Fit(dict(tensors), metadata)


def _read_fit(path: Path, device: torch.device) -> Fit:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})["facts"])
        tensors = weights.read_tensors(path)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise BenchError(f"the fit {path} is corrupt; --refit computes a new one") from error
    if metadata["format"] > FIT_FORMAT:
        raise BenchError(f"the fit {path} has format {metadata['format']}, from a newer version of bench")
    metadata["digest"] = hashing.hash_tensors(tensors)
    return Fit({name: tensor.to(device) for name, tensor in migrate_fit_tensors(tensors).items()}, metadata)
