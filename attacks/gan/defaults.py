"""The GAN architectures, and the default base GAN of each data set."""

from typing import Literal, NamedTuple

GANType = Literal["projection", "cgan", "acgan", "sngan"]
DCGAN_RATE = 4e-4
"""Adam's learning rate for a DCGAN."""
SNGAN_RATE = 1e-3
"""The same with a spectrally normalized discriminator."""


class BaseGAN(NamedTuple):
    """A bundled GAN, and its default value of the `focus` setting."""

    gan: GANType
    focus: float


DEFAULT_BASE_GANS = {"mnist": BaseGAN("projection", 0.6), "cifar10": BaseGAN("projection", 1.0)}
"""By data set, the GAN that `adaptive-gan` and `latent-search` start from."""
TRAINED_BASE_GAN = BaseGAN("projection", 0.3)
"""The same for any other data set."""
