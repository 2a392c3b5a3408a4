"""Runs a recipe, saves the weights with their model card, and loads them."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import nn

from bench.core.recipe import Context, Recipe, remove_checkpoints
from bench.core.replay import TrainingReplay
from bench.models.query_counter import QueryCounter
from bench.plugins import registry, specs
from bench.storage import partial_files
from bench.utils import devices, hashing, weights
from bench.utils.errors import UsageError
from bench.utils.files import ensure_writable_directory
from bench.utils.progress import build_progress
from bench.utils.seeding import use_seed

LOCK_SUFFIX = ".training-lock"


def train_recipe(recipe_spec: str, output_directory: Path, device_name: str, *, force: bool = False) -> Path:
    """Train a recipe, resuming from its checkpoint if there is one.

    Args:
        recipe_spec: A recipe's name with optional settings, such as "mnist/robust:epochs=2".
        output_directory: The directory for the checkpoint, the weights and the model card.
        device_name: A value of `--device`.
        force: Whether to replace existing weights that are different.

    Returns:
        The path of the weights.

    Raises:
        UsageError: If the recipe, a setting or the device is invalid, if `output_directory` is not writable, or if it
            has different weights of the same name and `force` is false.
    """
    spec = specs.parse_spec(recipe_spec)
    recipe: Recipe = specs.apply_settings(registry.load_plugin("recipes", spec.name), spec)
    dataset = registry.load_plugin("datasets", spec.name.partition("/")[0])
    device = devices.select_device(device_name)
    settings = specs.get_settings(recipe)
    stem = spec.name.replace("/", "-")
    path = ensure_writable_directory(output_directory) / f"{stem}.safetensors"
    identity = {"recipe": spec.name, "dataset": dataset.name, "settings": settings}
    is_built_in = registry.is_built_in_plugin("recipes", spec.name) and registry.is_built_in_plugin(
        "datasets", dataset.name
    )
    with (
        partial_files.remove_stale_on_exit(output_directory, f".*{LOCK_SUFFIX}"),
        FileLock(output_directory / f".{stem}{LOCK_SUFFIX}"),
        build_progress() as progress,
    ):
        if not force:
            _check_existing_card(path, identity)
        context = Context(
            dataset=dataset, device=device, seed=recipe.seed, progress=progress, checkpoint=path.with_suffix(".replay")
        )
        digest, result = hashing.hash_values(settings, hashing.hash_code([type(recipe)])), None
        if not is_built_in:
            replay_digest, result = _replay_recipe(recipe, context)
            digest = hashing.hash_values(digest, replay_digest)
        identity["training_digest"] = digest
        if not force:
            _check_existing_card(path, identity)
        context = replace(context, checkpoint=output_directory / f"{stem}-{digest[:12]}.checkpoint")
        network, seconds = result or train_network(recipe, context)
        tensors = weights.convert_to_half(network.state_dict())
        weights_digest = hashing.hash_tensors(tensors)
        if not force and path.exists() and _hash_weights_file(path) != weights_digest:
            raise _build_overwrite_error(path, "the weights differ")
        network.load_state_dict(tensors)  # The metrics must be those of the half-precision weights.
        with use_seed(device, recipe.seed, "measure"):
            metrics = recipe.measure(network.eval(), context)
        card = identity | {
            "figures": metrics,
            "seconds": round(seconds),
            "device": str(device),
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "weights_digest": weights_digest,
        }
        weights.save_with_card(path, tensors, card)
        if not is_built_in:  # Only an interrupted run of a user's recipe resumes. A finished one runs again.
            remove_checkpoints(context.checkpoint)
    return path


def train_network(recipe: Recipe, context: Context) -> tuple[nn.Module, float]:
    """Build and train the network of `recipe`. Return it with the training time in seconds."""
    with use_seed(context.device, recipe.seed):
        counter = QueryCounter(context.device)
        network = recipe.build(context.dataset).to(context.device)
        recipe.train(network, replace(context, counters={"meter": counter}))
        return network, counter.state_dict()["seconds"]


def _replay_recipe(recipe: Recipe, context: Context) -> tuple[str, tuple[nn.Module, float] | None]:
    """Return the digest of a `TrainingReplay` of `recipe`, and its result if it skipped no step."""
    replay, results = TrainingReplay(), []

    def train() -> dict[str, Any]:
        results.append(train_network(recipe, replace(context, replay=replay)))
        return results[0][0].state_dict()

    digest = replay.compute_digest(train, context.device)
    remove_checkpoints(context.checkpoint)
    return digest, None if replay.has_skipped_steps else results[0]


def _check_existing_card(path: Path, identity: Mapping[str, Any]) -> None:
    """Raise `UsageError` if there are weights at `path`, and they are not what their card and `identity` describe."""
    if not path.exists():
        return
    try:
        card = weights.read_card(path)
    except (KeyError, OSError, TypeError, ValueError):
        raise _build_overwrite_error(path, "it has no readable model card") from None
    for name, value in identity.items():
        if name in card and hashing.hash_values(card[name]) != hashing.hash_values(value):
            cause = "the recipe's code or data differ" if name == "training_digest" else f"its card has other {name}"
            raise _build_overwrite_error(path, cause)
    if "weights_digest" in card and card["weights_digest"] != _hash_weights_file(path):
        raise _build_overwrite_error(path, "it was modified after training")


def _hash_weights_file(path: Path) -> str | None:
    """Return the hash of the tensors at `path`, or None if the file is corrupt."""
    try:
        return hashing.hash_tensors(weights.read_tensors(path))
    except SafetensorError:
        return None


def _build_overwrite_error(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path} already exists, and {cause}; pass --force to replace it, or set another --out")


def load_trained(path: Path | str) -> Any:
    """Load a network that `bench train` wrote.

    Args:
        path: The `.safetensors` file. Its `.json` model card must be in the same directory.

    Returns:
        The network, of the type that its recipe builds: on the CPU, frozen and in eval mode.
    """
    card = weights.read_card(Path(path))
    # A setting that the card lacks takes its field's default, which builds the network as it was before that setting.
    registered_recipe = registry.load_plugin("recipes", card["recipe"])
    defaults = {
        field.name: field.default for field in fields(registered_recipe) if field.init and field.default is not MISSING
    }
    recipe = replace(registered_recipe, **defaults | card["settings"])
    with torch.random.fork_rng([]):
        network = recipe.build(registry.load_plugin("datasets", card["dataset"]))
    network.load_state_dict(weights.read_tensors(Path(path)))
    return network.eval().requires_grad_(False)
