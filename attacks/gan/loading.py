"""Provides the GAN that an attack starts from: bundled, untrained, from `bench train` or from a user's function."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.core.dataset import Dataset
from bench.models.validation import describe_shape
from bench.plugins import file_loader, registry, specs
from bench.training import load_trained
from bench.utils import weights
from bench.utils.errors import UsageError, check_usage, wrap_user_errors
from bench.utils.files import ensure_file_exists

from .defaults import GANType
from .generator import sample_noise
from .pretrained import get_bundled_path
from .recipes import GAN

VALIDATION_BATCH_SIZE = 20
RECIPE_NAMES: dict[GANType, str] = {"projection": "gan", "cgan": "dcgan", "acgan": "dcgan", "sngan": "dcgan"}


def build_untrained_gan(dataset: Dataset, gan_type: GANType) -> GAN:
    """Return a randomly initialized GAN with the architecture of its registered recipe."""
    recipe = registry.load_plugin("recipes", RECIPE_NAMES[gan_type], dataset.name)
    if gan_type != "projection":
        recipe = replace(recipe, conditioning=gan_type)
    gan: GAN = recipe.build(dataset)
    return gan


def get_pretrained_path(dataset: Dataset, gan_type: GANType) -> Path:
    """Return the path of a bundled GAN's weights.

    Raises:
        UsageError: If no GAN of `gan_type` is bundled for `dataset`.
    """
    path = get_bundled_path(dataset, RECIPE_NAMES[gan_type])
    check_usage(
        path.exists() and weights.read_card(path)["settings"].get("conditioning", gan_type) == gan_type,
        f"no pretrained {gan_type} is bundled for {dataset.name}: set start=scratch, or run `bench train "
        f"{dataset.name}/dcgan:conditioning={gan_type}` and set generator=trained/{path.name}",
    )
    return path


def load_custom_gan(spec: str, dataset: Dataset) -> GAN:
    """Load a user's generator, with its discriminator if it has one, and validate both on a small batch.

    Args:
        spec: `FILE.py:FUNCTION`, or the path of a .safetensors file from `bench train`.
        dataset: The data set whose images it must generate.

    Raises:
        UsageError: If a network cannot be loaded, fails or returns invalid outputs.
    """
    is_weights_file = spec.endswith(".safetensors")
    gan = _load_from_weights(Path(spec).expanduser()) if is_weights_file else _load_from_function(spec)
    labels = torch.arange(VALIDATION_BATCH_SIZE) % len(dataset.classes)
    with torch.no_grad(), torch.random.fork_rng([]):
        images = _validate_generator(gan.generator, spec, labels, dataset)
        if not is_weights_file and gan.discriminator is not None:
            _validate_discriminator(gan.discriminator, spec, images, labels, dataset)
    return gan


def _validate_generator(generator: nn.Module, spec: str, labels: Tensor, dataset: Dataset) -> Tensor:
    """Check the images that `generator` returns for `labels`, and return them."""
    latent_size = getattr(generator, "latent", None)
    check_usage(
        isinstance(latent_size, int) and latent_size > 0,
        f"{spec} needs an attribute `latent`, the length of its noise vector, that is an int > 0, got {latent_size}",
    )
    noise = sample_noise(generator, labels)
    images: Tensor = wrap_user_errors(lambda: generator(noise, labels), f"{spec} fails on (noise, labels)")
    expected_shape, actual_shape = (len(labels), *dataset.shape), describe_shape(images)
    check_usage(
        actual_shape == expected_shape, f"{spec} must return images of shape {expected_shape}, got {actual_shape}"
    )
    check_usage(
        bool(((images >= 0) & (images <= 1)).all()),
        f"{spec} must return pixels in [0, 1], got [{images.min():.2f}, {images.max():.2f}]; "
        "after a tanh, return (images + 1) / 2",
    )
    return images


def _validate_discriminator(
    discriminator: nn.Module, spec: str, images: Tensor, labels: Tensor, dataset: Dataset
) -> None:
    logits = wrap_user_errors(
        lambda: discriminator(images, labels), f"the discriminator of {spec} fails on (images, labels)"
    )
    check_usage(
        describe_shape(logits) in [(len(labels),), (len(labels), 1), (len(labels), 1 + len(dataset.classes))],
        f"the discriminator of {spec} must return one real-or-fake logit for each image, and may add a "
        f"logit for each class, got {describe_shape(logits)}",
    )


def _load_from_weights(path: Path) -> GAN:
    ensure_file_exists(path)
    network = wrap_user_errors(
        lambda: load_trained(path), f"{path} and its .json card must be unmodified outputs of `bench train`"
    )
    if not isinstance(network, GAN):
        raise UsageError(f"{path} must contain a GAN, got {type(network).__name__}")
    return network


def _load_from_function(spec: str) -> GAN:
    file, function_name, settings = specs.parse_spec(spec)
    if file is None or settings:
        raise UsageError(f"generator must be FILE.py:FUNCTION or a .safetensors file, got {spec!r}")
    function = file_loader.load_from_file(file, function_name)
    result = wrap_user_errors(function, f"the generator {spec} could not be built")
    if isinstance(result, tuple | list) and len(result) == 2:
        generator, discriminator = result
    else:
        generator, discriminator = result, None
    check_usage(
        isinstance(generator, nn.Module) and isinstance(discriminator, nn.Module | None),
        f"{spec} must return a generator, or a generator and a discriminator, as torch.nn.Modules, "
        f"got {type(generator).__name__} and {type(discriminator).__name__}",
    )
    return wrap_user_errors(lambda: deepcopy(GAN(generator, discriminator)).cpu().float().eval(), f"cannot copy {spec}")
