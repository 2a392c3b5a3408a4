"""AdvGAN's two generators, which map a batch of real images to perturbed images within its threat model."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, cosine_similarity, normalize, one_hot

from bench import Batch, Dataset
from bench.training.optimizers import Muon, split_parameters

from ..gan.conditioning import compute_pair_indices
from ..gan.refiner import RefinerUNet, clamp_straight_through

TRAINING_SHARPNESS, EVALUATION_SHARPNESS = 1.5, 4.5
"""The factor on the logits in a margin's softmax over the classes. A soft choice trains more classes at once."""
LOGIT_LOSS_WEIGHT = 0.1
MOMENTUM = 0.9


class UNetGenerator(RefinerUNet):
    """Adaptive GAN's U-Net, applied to real images and bounded by the eps-ball."""

    def __init__(self, dataset: Dataset, width: int) -> None:
        super().__init__(dataset.shape, len(dataset.classes), width)
        self.tone = None

    def perturb_images(self, batch: Batch) -> Tensor:
        """Return the perturbed images of `batch`."""
        pair_indices = compute_pair_indices(batch.labels, batch.targets, self.class_count)
        perturbation = self.steers[-1](self.compute_residual(batch.clean_images, pair_indices), pair_indices).float()
        if batch.norm == "linf":
            perturbation = 2 * clamp_straight_through(perturbation / 2 + 0.5) - 1
        else:
            perturbation = perturbation / perturbation.flatten(1).norm(dim=1).clamp(min=1)[:, None, None, None]
        return clamp_straight_through(batch.clean_images + batch.epsilon * perturbation)


class GradientGenerator(nn.Module):
    """An encoder that predicts the target's logits, and a decoder that computes the input gradient of their margin.

    The decoder is the encoder's backward pass, written out because a CPU is slow at a convolution's second derivative.

    Args:
        dataset: The images' channels and the number of logits.
        width: The channels at half resolution. Each further halving doubles them.
    """

    def __init__(self, dataset: Dataset, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        in_channels = dataset.shape[0]
        for kernel_size, out_channels in ((4, width), (3, 2 * width), (3, 4 * width)):
            self.layers.append(nn.Conv2d(in_channels, out_channels, kernel_size, 2, 1))
            self.layers.append(nn.Conv2d(out_channels, out_channels, 3, 1, 1))  # Residual, as its stride is 1.
            in_channels = out_channels
        self.head = nn.Linear(in_channels, len(dataset.classes))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]

    def forward(self, batch: Batch, class_weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the logits, and up to a positive factor the input gradient of their sum with `class_weights`.

        The default weights give a smooth margin that is positive for an adversarial image.
        """
        features = (batch.clean_images * 4 - 2).contiguous(memory_format=torch.channels_last)
        tape = []
        for layer in cast(list[nn.Conv2d], self.layers):
            preactivations = layer(features)
            gates = preactivations.sigmoid()
            activations = preactivations * gates
            tape.append((layer, torch.addcmul(gates, activations, 1 - gates), features.shape[2:]))  # SiLU's slope.
            features = features + activations if layer.stride[0] == 1 else activations
        logits = self.head(features.mean((2, 3)))

        if class_weights is None:
            class_weights = self._compute_margin_weights(logits, batch)
        gradient = (class_weights @ self.head.weight)[:, :, None, None]
        for layer, slopes, input_sides in reversed(tape):
            stride = layer.stride[0]
            output_padding = [(side + 2 - layer.kernel_size[0]) % stride for side in input_sides]
            input_gradient = conv_transpose2d(slopes * gradient, layer.weight, None, stride, 1, output_padding)
            gradient = gradient + input_gradient if stride == 1 else input_gradient
        return logits.float(), gradient.float()

    def perturb_images(self, batch: Batch) -> Tensor:
        """Return the images of `batch` after one step of length eps along the predicted gradient."""
        _, gradient = self(batch)
        if batch.norm == "linf":
            soft_signs = (gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-12)).tanh()
            direction = gradient.detach().sign() + (soft_signs - soft_signs.detach())
        else:
            direction = normalize(gradient.flatten(1)).view(gradient.shape)
        return clamp_straight_through(batch.clean_images + batch.epsilon * direction)

    def compute_distillation_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the error in the direction of the input gradient of `model`, and in its logits."""
        images = batch.clean_images.detach().requires_grad_()
        expected_logits = model(images).float()
        class_weights = self._compute_margin_weights(expected_logits, batch)
        (expected_gradient,) = torch.autograd.grad(expected_logits, images, class_weights)
        logits, gradient = self(batch, class_weights)
        expected_logits = expected_logits.detach()
        # Relative to the variance of the logits, so that a target with large logits has the same balance of terms.
        logit_loss = (logits - expected_logits).var(1).mean() / (expected_logits.var(1).mean() / 4).clamp(min=1)
        similarities = cosine_similarity(gradient.flatten(1), expected_gradient.flatten(1))
        loss: Tensor = 1 - similarities.mean() + LOGIT_LOSS_WEIGHT * logit_loss
        return loss

    def build_optimizers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        """Return Muon for the hidden layers, and Adam for the rest."""
        matrices, other_parameters = split_parameters(self, self.layers[1:])
        adam = torch.optim.Adam(other_parameters, learning_rate / 4, fused=True)
        return [Muon(matrices, learning_rate, MOMENTUM, weight_decay=0.01), adam]

    def _compute_margin_weights(self, logits: Tensor, batch: Batch) -> Tensor:
        reference = batch.labels if batch.targets is None else batch.targets
        other_logits = logits.detach().float().scatter(1, reference[:, None], -torch.inf)
        sharpness = TRAINING_SHARPNESS if self.training else EVALUATION_SHARPNESS
        weights = (sharpness * other_logits).softmax(1) - one_hot(reference, logits.shape[1])
        return weights if batch.targets is None else -weights
