"""The training recipes of the bundled targets."""

from bench.training.classifier import ClassifierRecipe

MNIST_STANDARD = ClassifierRecipe("16k5 pool 32k5 pool d128", epochs=2, seed=1, shift=1, batch_norm=False)
"""An MNIST ConvNet trained on clean images."""
MNIST_ROBUST = ClassifierRecipe(
    "32k4s2 64k4s2 64s2 d256", epochs=6, seed=2, shift=0, batch_norm=False, eps=0.32, steps=7, ramp=0.25
)
"""An MNIST ConvNet trained on PGD examples."""
CIFAR10_STANDARD = ClassifierRecipe("24 pool 64 pool 96 96 pool 128 mean", epochs=7, seed=3, mirror=True, smoothing=0.1)
"""A CIFAR-10 ConvNet trained on clean images."""
CIFAR10_ROBUST = ClassifierRecipe(
    "48k4s2 res 96s2 res 192s2 res mean", epochs=18, seed=4, activation="silu", mirror=True, eps=8 / 255
)
"""A CIFAR-10 ResNet trained on N-FGSM examples."""
