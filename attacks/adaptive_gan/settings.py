"""Adaptive GAN's settings, and the two recipes that fill in the omitted ones."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from bench.utils.errors import check_range, check_usage

from ..gan.defaults import DCGAN_RATE, DEFAULT_BASE_GANS, SNGAN_RATE, TRAINED_BASE_GAN, GANType
from ..settings import get_resolved

Start = Literal["pretrained", "scratch"]
Loss = Literal["ce", "cw"]

MUON_RATE = 0.01
SNGAN_PAIR_RATE = 0.02
CUSTOM_DISCRIMINATOR_REALISM = 0.3
"""The default `realism` with a custom discriminator, where the recipe's value is 0."""

ADDED_DEFAULTS: dict[str, Any] = {
    "modes": 1,
    "pair_rate": 0.003,
    "success": 0.0,
    "semantic": 0.0,
    "diversity": 0.8,
    "shared_fit": False,
    "loss": "ce",
    "shift": 0.0,
    "feature_map": 0.0,
    "base_steps": 0,
}
"""The defaults that `RECIPES` omits. At these values, the settings are not part of a fit's key."""

_NO_ANCHORS = {"anchor": 0.0, "edges": 0.0, "likeness": 0.0, "feature_map": 0.0}
_PAPER = _NO_ANCHORS | {
    "focus": 0.0,
    "retouch": 0,
    "batch_size": 64,
    "alpha": 1.0,
    "margin": 0.0,
    "realism": 1.0,
    "keeper": 0.0,
}
_STRONG = {"start": "pretrained"}
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "strong": {
        "mnist": _STRONG
        | DEFAULT_BASE_GANS["mnist"]._asdict()
        | {"retouch": 28, "steps": 6000, "batch_size": 32, "alpha": 10.0, "margin": 1.0}
        | {"realism": 0.0, "keeper": 12.0, "anchor": 200.0, "edges": 0.0, "likeness": 30.0},
        "cifar10": _STRONG
        | DEFAULT_BASE_GANS["cifar10"]._asdict()
        | {"retouch": 24, "steps": 1500, "batch_size": 32, "alpha": 1.0, "margin": 0.3}
        | {"realism": 0.15, "keeper": 0.0, "anchor": 10.0, "edges": 2.0, "likeness": 1.0},
    },
    "paper": {
        "mnist": _PAPER | {"gan": "sngan", "start": "scratch", "steps": 2811},
        "cifar10": _PAPER | {"gan": "acgan", "start": "pretrained", "steps": 1562},
    },
}
TUNED_DEFAULTS: dict[str, dict[str, Any]] = {
    "mnist": {"focus": 0.9, "retouch": 32, "steps": 10_000, "loss": "cw", "success": 0.965, "shift": 2.0}
    | {"keeper": 4.0, "anchor": 300.0, "feature_map": 120.0, "shared_fit": True},
    "cifar10": _NO_ANCHORS
    | {"focus": 0.6, "retouch": 0, "steps": 4000, "batch_size": 16, "rate": 0.005, "pair_rate": 0.005}
    | {"alpha": 10.0, "success": 0.95, "realism": 0.6, "semantic": 30.0, "modes": 4, "shared_fit": True},
}
"""By data set, the values that `strong` has for the bundled generator, unless `retouch` is set to another value."""
TRAINED_BASE_DEFAULTS = (
    ADDED_DEFAULTS
    | RECIPES["strong"]["mnist"]
    | TUNED_DEFAULTS["mnist"]
    | TRAINED_BASE_GAN._asdict()
    | {"steps": 2000, "rate": MUON_RATE, "shift": 0.0}
)
"""The values for a base GAN that the attack trains itself."""


@dataclass(frozen=True)
class Settings:
    """The settings as the user gives them. `compute_defaults` fills in those that are None.

    Attributes:
        recipe: The set of defaults.
        gan: The architecture of the base GAN.
        start: Whether the base GAN has its bundled weights or random ones.
        generator: A custom pretrained GAN, in place of `gan`: FILE.py:FUNCTION, or a file from `bench train`.
        focus: How far a pretrained `projection` generator is restricted to typical images of each class.
        retouch: The width of a refiner that is trained after the frozen generator. At 0 the generator is trained.
        steps: The number of training steps. At 0 the attack returns the base generator's images.
        batch_size: The images in a step.
        rate: The learning rate of the generator or refiner.
        modes: The number of embeddings of each class pair, of which the noise selects one. A refiner has one.
        pair_rate: The learning rate of the class pairs' embeddings, where the generator is trained.
        alpha: The weight of the attack loss, or with `success` its initial weight.
        success: The fraction of training images that should succeed, to which `alpha` is adjusted. 0 fixes `alpha`.
        beta: The weight in that loss of images that are already adversarial: 0 is the masked loss, 1 the unmasked.
        margin: The logit margin above which an image counts as adversarial in that loss.
        realism: The weight of the GAN loss.
        keeper: The weight of the auxiliary classifier's cross-entropy, which preserves the source class.
        anchor: The weight of the distance from the base generator's image, in pixels.
        edges: The weight of that distance in high-pass filtered images.
        likeness: The weight of that distance in a network's features.
        semantic: The weight of the loss that moves images toward real ones of the source class, in ImageNet features.
        diversity: Within that loss, the weight of the term that moves them away from other generated images.
        shared_fit: Whether an untargeted run uses the targeted fit, with random target classes.
        loss: The attack loss of an image: the cross-entropy, or the amount by which its logit margin is below `margin`.
        shift: The largest translation, in pixels, of the base generator's image that a refiner can learn.
        feature_map: The weight of the distance from that image in the auxiliary classifier's last feature map.
        base_steps: The training steps of a base GAN that the attack trains itself. 0 selects the bundled one.
    """

    recipe: Literal["strong", "paper"] = "strong"
    gan: GANType | None = None
    start: Start | None = None
    generator: str | None = None
    focus: float | None = None
    retouch: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    rate: float | None = None
    alpha: float | None = None
    beta: float = 0.0
    margin: float | None = None
    realism: float | None = None
    keeper: float | None = None
    anchor: float | None = None
    edges: float | None = None
    likeness: float | None = None
    modes: int | None = None
    pair_rate: float | None = None
    success: float | None = None
    semantic: float | None = None
    diversity: float | None = None
    shared_fit: bool | None = None
    loss: Loss | None = None
    shift: float | None = None
    feature_map: float | None = None
    base_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("focus", "retouch", "steps", "alpha", "margin", "realism", "keeper", "semantic", *_NO_ANCHORS):
            check_range(name, getattr(self, name), at_least=0)
        for name in ("beta", "success", "diversity"):
            check_range(name, getattr(self, name), at_least=0, at_most=1)
        check_range("base_steps", self.base_steps, at_least=0)
        check_range("shift", self.shift, at_least=0, at_most=8)
        check_range("modes", self.modes, at_least=1, at_most=64)
        check_range("pair_rate", self.pair_rate, above=0)
        check_range("rate", self.rate, above=0)
        check_range("batch_size", self.batch_size, at_least=8, at_most=8192)
        check_range("retouch", self.retouch, at_most=512)
        if self.retouch:
            check_usage(self.modes in (None, 1), f"modes must be 1 with retouch={self.retouch}, got {self.modes}")
        if self.retouch == 0:
            check_usage(not self.shift, f"shift must be 0 with retouch=0, which has no refiner, got {self.shift}")
        if self.generator is not None:
            check_usage(self.gan is None, f"gan must be omitted with generator={self.generator}, got {self.gan}")
            check_usage(
                self.start != "scratch", f"start must be pretrained with generator={self.generator}, got scratch"
            )
        if self.start == "scratch":
            check_usage(self.steps != 0, "steps must be >= 1 with start=scratch, which has no base generator, got 0")
            for name in ("retouch", *_NO_ANCHORS):
                value = getattr(self, name)
                check_usage(not value, f"{name} must be 0 with start=scratch, which has no base generator, got {value}")

    def compute_defaults(self, dataset: str, has_custom_discriminator: bool) -> dict[str, Any]:
        """Return the recipe's value for each omitted setting, adjusted to be compatible with the given ones.

        Args:
            dataset: The data set's name.
            has_custom_discriminator: Whether `generator` includes a discriminator.

        Raises:
            UsageError: If the given settings conflict.
        """
        if self.base_steps:
            self._check_trained_base(dataset)
            defaults = TRAINED_BASE_DEFAULTS
        else:
            defaults = self._compute_recipe_defaults(dataset, has_custom_discriminator)
        return {name: value for name, value in defaults.items() if getattr(self, name) is None}

    def _check_trained_base(self, dataset: str) -> None:
        context = f"with a base GAN that is trained on {dataset}"
        check_usage(self.generator is None, f"generator must be omitted {context}, got {self.generator}")
        check_usage(self.retouch != 0, f"retouch must be >= 1 {context}, got 0")
        for name in ("recipe", "gan", "start", "modes", "semantic"):
            value, expected = getattr(self, name), TRAINED_BASE_DEFAULTS.get(name, "strong")
            check_usage(value in (None, expected), f"{name} must be {expected} {context}, got {value}")

    def _compute_recipe_defaults(self, dataset: str, has_custom_discriminator: bool) -> dict[str, Any]:
        defaults = ADDED_DEFAULTS | RECIPES[self.recipe][dataset]
        if self.generator is not None:
            defaults |= {"gan": None, "start": "pretrained"}
            if not has_custom_discriminator:
                check_usage(
                    not self.realism, f"realism must be 0, as {self.generator} has no discriminator, got {self.realism}"
                )
                defaults["realism"] = 0.0
                if defaults["anchor"] == 0:
                    defaults["anchor"] = RECIPES["strong"][dataset]["anchor"]
            elif defaults["realism"] == 0:
                defaults["realism"] = CUSTOM_DISCRIMINATOR_REALISM

        gan = defaults["gan"] if self.gan is None else self.gan
        start = defaults["start"] if self.start is None else self.start
        if start == "scratch":
            defaults |= _NO_ANCHORS | {"retouch": 0}
        if (gan, start) != ("projection", "pretrained"):
            check_usage(not self.focus, f"focus must be 0 without gan=projection,start=pretrained, got {self.focus}")
            defaults["focus"] = 0.0

        refiner_width = defaults["retouch"] if self.retouch is None else self.retouch
        if refiner_width == 0 and self.generator is None:
            defaults["realism"] = 1.0
        defaults["rate"] = MUON_RATE if refiner_width > 0 or gan == "projection" else DCGAN_RATE
        if gan == "sngan" and refiner_width == 0:
            defaults |= {"rate": SNGAN_RATE, "pair_rate": SNGAN_PAIR_RATE}
        is_bundled = (self.recipe, gan, start) == ("strong", "projection", "pretrained")
        if is_bundled and self.steps != 0 and self.retouch in (None, TUNED_DEFAULTS[dataset]["retouch"]):
            defaults |= TUNED_DEFAULTS[dataset]
        return defaults


@dataclass(frozen=True)
class FitSettings:
    """The resolved values of the `Settings` that training reads."""

    start: Start
    retouch: int
    steps: int
    batch_size: int
    rate: float
    alpha: float
    beta: float
    margin: float
    realism: float
    keeper: float
    anchor: float
    edges: float
    likeness: float
    modes: int
    pair_rate: float
    success: float
    semantic: float
    diversity: float
    loss: Loss
    shift: float
    feature_map: float
    base_steps: int

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Copy the values from `settings`.

        Raises:
            BenchError: If one of them is still None.
        """
        return cls(**{field.name: get_resolved(field.name, getattr(settings, field.name)) for field in fields(cls)})
