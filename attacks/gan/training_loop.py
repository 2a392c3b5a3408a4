"""The GAN training loop, for training from scratch and for adaptive retraining."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from bench.core.recipe import Context, Stateful
from bench.kit.cuda_graphs import build_training_step
from bench.training import augmentation
from bench.training.optimizers import Muon, ScheduledOptimizer, split_parameters

Features = dict[str, Tensor]
"""The discriminator's inputs for a batch of images, by name."""

BatchGenerator = Callable[[Tensor, Tensor, Tensor], tuple[Features, Tensor | float]]
"""Maps the step index, real images and their labels to the features of generated images and an additional loss."""

EMA_WINDOW_FRACTION = 0.05
"""The window of the generator's moving average, as a fraction of the steps so far."""


class GANLoss(ABC):
    """A discriminator, with the losses that it and the generator minimize.

    Attributes:
        network: The discriminator.
    """

    network: nn.Module

    def extract_features(self, images: Tensor) -> Features:
        """Return the discriminator's inputs. This has no trainable weights, so it runs once for both losses."""
        return {"images": images}

    @abstractmethod
    def compute_discriminator_loss(self, real: Features, fake: Features, labels: Tensor) -> Tensor:
        """Return the discriminator's loss on `real` and `fake` images, which both have the classes `labels`."""

    @abstractmethod
    def compute_generator_loss(self, fake: Features, labels: Tensor) -> Tensor:
        """Return the generator's loss on `fake` images, which have the classes `labels`."""


def build_optimizers(
    network: nn.Module, hidden_layers: nn.Module | None, learning_rate: float
) -> list[torch.optim.Optimizer]:
    """Return Muon for `hidden_layers`, and Adam at a tenth of `learning_rate` for the rest of `network`.

    Without `hidden_layers`, return DCGAN's Adam at `learning_rate` for all of `network`.
    """
    if hidden_layers is None:
        return [torch.optim.Adam(network.parameters(), learning_rate, (0.5, 0.999), fused=True)]
    matrices, other_parameters = split_parameters(network, hidden_layers)
    return [
        Muon(matrices, learning_rate, 0.5, weight_decay=0.02),
        torch.optim.Adam(other_parameters, learning_rate / 10, (0.5, 0.99), fused=True),
    ]


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def train_gan(
    generator: nn.Module,
    generate_batch: BatchGenerator,
    gan_loss: GANLoss | None,
    context: Context,
    *,
    generator_optimizers: list[torch.optim.Optimizer],
    discriminator_optimizers: list[torch.optim.Optimizer],
    steps: int,
    batch_size: int,
    flip_real_images: bool = False,
    gan_loss_weight: float = 1.0,
    **checkpointed: Stateful,
) -> None:
    """Alternate discriminator and generator steps, then set `generator` to the moving average of its weights.

    Args:
        generator: The network that `generate_batch` runs.
        generate_batch: Generates the images of one step.
        gan_loss: The discriminator and its losses. With None, only the loss from `generate_batch` is minimized.
        context: The training data, device and checkpoint.
        generator_optimizers: The optimizers of `generator`.
        discriminator_optimizers: The optimizers of `gan_loss.network`.
        steps: The number of steps.
        batch_size: The real images, and the generated ones, in a step.
        flip_real_images: Whether to apply random horizontal flips to the real images.
        gan_loss_weight: The weight of `gan_loss` in the generator's loss.
        **checkpointed: More objects to save in the checkpoint and restore from it.
    """
    average = deepcopy(generator).requires_grad_(False)
    generator_optimizer = ScheduledOptimizer(*generator_optimizers, hold_fraction=0.5)
    discriminator_optimizer = ScheduledOptimizer(*discriminator_optimizers, hold_fraction=0.5)
    # These keys are part of the checkpoint format.
    checkpointed |= {"generator": generator, "average": average}
    if gan_loss is not None:
        checkpointed["critic"] = gan_loss.network
    checkpointed |= {"forger": generator_optimizer, "learner": discriminator_optimizer}

    def update_networks(step: Tensor, real_images: Tensor, labels: Tensor) -> None:
        fake, loss = generate_batch(step, real_images, labels)
        if gan_loss is not None:
            detached_fake = {name: tensor.detach() for name, tensor in fake.items()}
            if flip_real_images:
                real_images = augmentation.flip_images(real_images)
            real = gan_loss.extract_features(real_images)
            discriminator_optimizer.step(gan_loss.compute_discriminator_loss(real, detached_fake, labels))
            loss = loss + gan_loss_weight * gan_loss.compute_generator_loss(fake, labels)
        generator_optimizer.step(torch.as_tensor(loss))

    run_step = build_training_step(update_networks, context.device)
    average_tensors, current_tensors = _list_float_tensors(average), _list_float_tensors(generator)
    for step, real_images, labels in context.batches(steps, batch_size, **checkpointed):
        for optimizer in (generator_optimizer, discriminator_optimizer):
            optimizer.update_learning_rate((step + 0.5) / steps)
        run_step(labels.new_full([1], step), real_images, labels)
        update_average = get_ema_multi_avg_fn(decay=1 - 1 / (1 + EMA_WINDOW_FRACTION * step))
        update_average(average_tensors, current_tensors, None)
    generator.load_state_dict(average.state_dict())
