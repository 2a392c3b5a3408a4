"""The judge of a dataset that has no bundled one. It is trained on first use, and measures its own acceptance rates."""

from dataclasses import dataclass, replace
from typing import cast, override

import torch
from torch import Tensor, nn

from bench import diversity
from bench.core.dataset import Dataset, Split
from bench.core.recipe import Context, Recipe
from bench.data import small_images
from bench.kit.batching import predict_in_chunks
from bench.storage.records import Acceptance
from bench.training.cache import load_or_train
from bench.utils.progress import build_progress

from .calibration import round_down_to_half
from .networks import Calibration, EnsembleJudge
from .outliers import OUTLIER_TRANSFORMS
from .recipes import JudgeRecipe

STEPS = 1200
"""The training steps of each member."""
BATCH_SIZE = 80
FEATURE_COUNT = 64
HELD_OUT_FRACTION = 0.2
"""The fraction of the training split, up to `diversity.SAMPLE_COUNT` images, that is used only for calibration."""
REJECTED_FRACTION = 0.05
"""The fraction of the correctly classified held-out images that are below the confidence threshold."""
MAX_MEASURED_COUNT = 2000
OUTLIER_CHUNK_SIZE = 20
"""The images that share an outlier transform's random parameters."""


class TrainedJudge(EnsembleJudge):
    """Two small networks that are trained on the dataset to reject outliers, one of them L2-robust.

    Attributes:
        labels: The label of each class as the target has it, followed by -1 for a rejected image.
        rates: The values of `acceptance`.
    """

    labels: Tensor
    rates: Tensor

    def __init__(self, members: nn.ModuleList, class_count: int, reference_count: int) -> None:
        calibration = Calibration(FEATURE_COUNT, reference_count)
        super().__init__(members, [1.0] * len(members), class_count, calibration)
        self.register_buffer("labels", torch.tensor([*range(class_count), -1]))
        self.register_buffer("rates", torch.zeros(2))

    @property
    def acceptance(self) -> Acceptance:
        """The rates on the test split, which neither training nor calibration uses."""
        return Acceptance(*(round(rate, 1) for rate in self.rates.tolist()))

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.labels[super().forward(images)]


@dataclass(frozen=True)
class TrainedJudgeRecipe(Recipe):
    """Trains the members of a `TrainedJudge`, calibrates it and measures its acceptance rates.

    Attributes:
        steps: The training steps of each member.
        seed: The random seed.
    """

    steps: int
    seed: int = 31

    def _list_member_recipes(self, dataset: Dataset, epochs: float = 1) -> list[JudgeRecipe]:
        side = max(dataset.shape[1:])
        stem = "16k5s2 32s2" if side > 32 else "16k5s2 32"
        noise_trained = JudgeRecipe(
            f"{stem} pool 64 res mean d{FEATURE_COUNT}", epochs, self.seed, batch_size=BATCH_SIZE, noise=0.15
        )
        robust = replace(noise_trained, layers="16k5s2 32s2 res 64s2 d128", noise=0, norm="l2", eps=side / 48)
        return [noise_trained, robust]

    @override
    def build(self, dataset: Dataset) -> TrainedJudge:
        members = nn.ModuleList(recipe.build(dataset) for recipe in self._list_member_recipes(dataset))
        return TrainedJudge(members, len(dataset.classes), _count_held_out_images(dataset.load("train")))

    @override
    def train(self, network: TrainedJudge, context: Context) -> None:
        train, held_out = _split_training_set(context.train)
        recipes = self._list_member_recipes(context.dataset, self.steps * BATCH_SIZE / len(train.labels))
        for index, (recipe, member) in enumerate(zip(recipes, network.judges, strict=True)):
            assert isinstance(member, nn.Sequential)
            recipe.train(member, replace(context, seed=self.seed + index).stage(f"member-{index}", train))
        network.eval().requires_grad_(False).half().float()  # The rates must be those of the saved weights.
        _calibrate_judge(network, train, held_out)
        _measure_acceptance(network, context.dataset.load("test").first(MAX_MEASURED_COUNT).to(context.device))


def _count_held_out_images(split: Split) -> int:
    return min(int(HELD_OUT_FRACTION * len(split.labels)), diversity.SAMPLE_COUNT)


def _split_training_set(split: Split) -> tuple[Split, Split]:
    """Return the images to train on, and a fixed random subset that is held out."""
    indices = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(0))
    held_out_count = _count_held_out_images(split)
    return split.select(indices[held_out_count:]), split.select(indices[:held_out_count])


def _calibrate_judge(judge: TrainedJudge, train: Split, held_out: Split) -> None:
    images, labels = held_out.take(slice(None))
    confidence, predictions = judge.predict_in_chunks(images)
    correct_confidence = confidence[predictions == labels]
    if len(correct_confidence) > 0:
        judge.calibration.gate.copy_(round_down_to_half(correct_confidence.quantile(REJECTED_FRACTION)))
    judge.calibration.store_reference(judge.features, images, train)


def _measure_acceptance(judge: TrainedJudge, test: Split) -> None:
    images, labels = test.take(slice(None))
    chunks = images.split(OUTLIER_CHUNK_SIZE)
    outliers = torch.cat([transform(chunk) for transform in OUTLIER_TRANSFORMS for chunk in chunks])
    masks = predict_in_chunks(judge, images) == labels, predict_in_chunks(judge, outliers) >= 0
    judge.rates.copy_(100 * torch.stack([mask.float().mean() for mask in masks]))


def load_judge(dataset: Dataset, device: torch.device) -> TrainedJudge:
    """For any dataset of small images: two small networks that are trained on it once, to reject outliers."""
    with build_progress() as progress:
        judge, _ = load_or_train(
            "judge", TrainedJudgeRecipe(STEPS), small_images.cache_in_memory(dataset), device, progress
        )
    judge.labels[:-1] = torch.tensor(small_images.list_own_labels(dataset))
    return cast(TrainedJudge, judge)
