"""The training loop of every classifier: targets, judges and the attacks' auxiliary classifiers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, override

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bench.core.attack import Batch
from bench.core.dataset import Dataset
from bench.core.recipe import Context, Recipe
from bench.kit.batching import predict_in_chunks
from bench.kit.cuda_graphs import build_training_step
from bench.kit.pgd import run_pgd
from bench.training import augmentation
from bench.training.convnet import build_convnet
from bench.training.optimizers import Muon, ScheduledOptimizer, split_parameters
from bench.utils.errors import check_range, check_usage


@dataclass(frozen=True)
class ClassifierRecipe(Recipe):
    """Supervised training of a convolutional classifier, on adversarial examples if `eps` is above zero.

    Attributes:
        layers: The architecture, in the notation of `build_convnet`.
        epochs: The number of passes over the training split, which may be fractional.
        seed: The seed of the initial weights, the shuffling and the augmentation.
        activation: The activation function.
        batch_norm: Whether batch normalization follows each convolution.
        batch_size: The number of training images in each step.
        rate: Muon's peak learning rate. AdamW's is a quarter of it.
        weight_decay: Muon's weight decay.
        smoothing: The label smoothing of the cross-entropy.
        shift: The largest random translation, in pixels.
        mirror: Whether to flip images horizontally at random.
        noise: The largest standard deviation of the added Gaussian noise.
        norm: The norm of adversarial training.
        eps: The final epsilon of adversarial training.
        steps: The attack's steps. One is N-FGSM (de Jorge et al., 2022); more are PGD (Madry et al., 2018).
        ramp: The fraction of training over which epsilon grows from zero to `eps`.
    """

    layers: str
    epochs: float
    seed: int
    activation: Literal["relu", "silu"] = "relu"
    batch_norm: bool = True
    batch_size: int = 128
    rate: float = 0.02
    weight_decay: float = 0.05
    smoothing: float = 0.0
    shift: int = 2
    mirror: bool = False
    noise: float = 0.0
    norm: Literal["linf", "l2"] = "linf"
    eps: float = 0.0
    steps: int = 1
    ramp: float = 0.15

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, above=0)
        check_range("rate", self.rate, above=0)
        check_range("ramp", self.ramp, above=0)
        check_range("steps", self.steps, at_least=1)
        check_range("batch_size", self.batch_size, at_least=2, at_most=8192)
        check_range("eps", self.eps, at_least=0)
        check_range("noise", self.noise, at_least=0)
        check_range("shift", self.shift, at_least=0)

    def get_output_count(self, dataset: Dataset) -> int:
        """Return the number of logits."""
        return len(dataset.classes)

    @override
    def build(self, dataset: Dataset) -> nn.Sequential:
        return build_convnet(
            dataset.shape, self.get_output_count(dataset), self.layers, self.activation, self.batch_norm
        )

    def prepare_batch(self, images: Tensor, labels: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor]:
        """Return the augmented images and their labels. Adversarial training perturbs this result."""
        if self.mirror:
            images = augmentation.flip_images(images)
        images = augmentation.shift_images(images, self.shift)
        return augmentation.add_noise(images, self.noise), labels

    @override
    def train(self, network: nn.Sequential, context: Context) -> None:
        network.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload, unused-ignore]
        hidden_layers = nn.ModuleList(list(network)[2:-1])  # Without the normalization, first layer and last layer.
        hidden_weights, other_parameters = split_parameters(network, hidden_layers)
        check_usage(bool(hidden_weights), f"layers must name at least two layers with weights, got {self.layers!r}")
        optimizer = ScheduledOptimizer(
            Muon(hidden_weights, self.rate, momentum=0.9, weight_decay=self.weight_decay),
            torch.optim.AdamW(other_parameters, self.rate / 4, weight_decay=0.01, fused=True),
        )
        compute_loss = self.build_loss(network, context)

        def update_weights(images: Tensor, labels: Tensor, eps: float) -> None:
            images = images.contiguous(memory_format=torch.channels_last)
            if eps > 0:
                images = self._perturb_images(network, Batch(images, labels, eps=eps, norm=self.norm))
            optimizer.step(compute_loss(images, labels))

        take_step = build_training_step(update_weights, context.device)
        step_count = max(1, round(self.epochs * len(context.train.labels) / self.batch_size))
        # The keyword names are keys in the checkpoint.
        for step, images, labels in context.batches(step_count, self.batch_size, network=network, learner=optimizer):
            progress = (step + 0.5) / step_count
            optimizer.update_learning_rate(progress)
            take_step(*self.prepare_batch(images, labels, context.dataset), self.eps * min(1, progress / self.ramp))

    def build_loss(self, network: nn.Sequential, context: Context) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the loss to minimize, as a function of images and labels."""
        return lambda images, labels: cross_entropy(network(images), labels, label_smoothing=self.smoothing)

    def _perturb_images(self, network: nn.Module, batch: Batch) -> Tensor:
        if self.steps > 1:
            return run_pgd(network, batch, steps=self.steps, step_size=2 * batch.epsilon / self.steps, restarts=1)
        if batch.norm == "linf":
            # N-FGSM: noise of twice epsilon, with no projection afterward, prevents catastrophic overfitting.
            noise = torch.empty_like(batch.clean_images).uniform_(-2 * batch.epsilon, 2 * batch.epsilon)
            batch = replace(batch, images=(batch.clean_images + noise).clamp(0, 1))
        return run_pgd(network, batch, steps=1, step_size=batch.epsilon)

    @override
    def measure(self, network: nn.Module, context: Context) -> dict[str, float]:
        images, labels = context.dataset.load("test").to(context.device).take(slice(None))
        is_correct = predict_in_chunks(network, images).argmax(1) == labels
        return {"test_accuracy": 100 * int(is_correct.sum()) / len(labels)}
