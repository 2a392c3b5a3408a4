"""Loads the pretrained classifiers of timm and transformers, with their preprocessing inside the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor, nn

from bench.utils import hashing
from bench.utils.downloads import get_hub_copy_path
from bench.utils.errors import check_usage
from bench.utils.progress import bypass_stderr_redirection

ClassNames = tuple[tuple[str, ...], ...]

MIN_IMAGENET_AGREEMENT = 0.9
"""The fraction of a model's labels that must be ImageNet's, in order, for its outputs to get WordNet ids."""


class PretrainedModel(hashing.PinnedModule):
    """A library's classifier on images in [0, 1]. Images of its native size are not resized or cropped again.

    Attributes:
        network: The library's module.
        class_names: The known names of each output: its WordNet id, its label and each synonym.
        input_size: The side length that `network` takes.
        channel_count: The number of channels that `network` takes.
    """

    has_known_normalization = True
    """Validation does not search for a better one."""

    def __init__(
        self, network: nn.Module, settings: object, class_names: ClassNames, input_shape: Sequence[int]
    ) -> None:
        """Wrap `network`. `settings` holds all that determines the outputs, other than the weights."""
        super().__init__(hashing.hash_values(settings))
        self.network, self.class_names = network, class_names
        self.channel_count, self.input_size = input_shape[0], max(input_shape[1:])
        self._native_size = tuple(input_shape[1:])

    def _expand_channels(self, images: Tensor) -> Tensor:
        return images.expand(-1, self.channel_count, -1, -1) if images.shape[1] == 1 else images

    def _has_native_size(self, images: Tensor) -> bool:
        return tuple(images.shape[2:]) == self._native_size


class TimmModel(PretrainedModel):
    """A timm network behind its evaluation transform."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Any) -> None:
        from timm.data.config import resolve_model_data_config
        from timm.data.transforms_factory import create_transform

        config = resolve_model_data_config(network)
        settings = [network.pretrained_cfg["architecture"], config]
        super().__init__(network, settings, _list_timm_class_names(network), config["input_size"])
        transform: Any = create_transform(**config)
        self.resize_steps = transform.transforms[:-2]  # The last two convert to a tensor and normalize.
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(-1, 1, 1))

    @override
    def forward(self, images: Tensor) -> Tensor:
        if not self._has_native_size(images):
            for step in self.resize_steps:
                images = step(images)
        logits: Tensor = self.network((self._expand_channels(images) - self.mean) / self.std)
        return logits


class TransformersModel(PretrainedModel):
    """A transformers network behind its image processor, whose torchvision backend is differentiable."""

    def __init__(self, network: Any, processor: Any) -> None:
        config = network.config
        ignored_keys = ("_name_or_path", "transformers_version")
        settings = [{key: value for key, value in config.to_diff_dict().items() if key not in ignored_keys}]
        settings.append(processor.to_dict())
        labels = [(config.id2label[index],) for index in range(config.num_labels)]
        blank_image = torch.zeros(1, getattr(config, "num_channels", 3), 64, 64)
        input_shape = processor(blank_image, return_tensors="pt")["pixel_values"].shape[1:]
        super().__init__(network, settings, _complete_class_names(labels), input_shape)
        self.processor = processor

    @override
    def forward(self, images: Tensor) -> Tensor:
        if len(images) == 0:  # The processor rejects an empty batch.
            return images.flatten(1)[:, :1].expand(0, len(self.class_names))
        options = {"do_resize": False, "do_center_crop": False} if self._has_native_size(images) else {}
        inputs = self.processor(
            255 * self._expand_channels(images), return_tensors="pt", input_data_format="channels_first", **options
        )
        logits: Tensor = self.network(**inputs).logits
        return logits


def load_timm_model(name: str) -> TimmModel:
    """Load a timm model by its `name`, its repository on the Hugging Face Hub, or its directory."""
    import timm

    name, options = name.removeprefix("timm/"), {}
    if (Path(name).expanduser() / "config.json").is_file():
        name = f"local-dir:{Path(name).expanduser()}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    elif get_hub_copy_path(name).is_file():
        options["file"] = str(get_hub_copy_path(name))
    with bypass_stderr_redirection():
        network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=options or None)
    check_usage(bool(network.num_classes), "it is a feature extractor without a classification head")
    return TimmModel(network).eval()


def load_transformers_model(name: str) -> PretrainedModel:
    """Load an image classifier by its repository on the Hugging Face Hub or its directory. No remote code is run."""
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    name = str(Path(name).expanduser()) if name.startswith("~") else name
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type == "timm_wrapper":  # Its processor is not differentiable.
        return load_timm_model(name)
    with bypass_stderr_redirection():
        network, report = AutoModelForImageClassification.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    missing_keys = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    check_usage(
        not missing_keys, f"it is not a trained classifier: it has no weights for {', '.join(missing_keys[:3])}"
    )
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return TransformersModel(network, processor).eval()


def _list_timm_class_names(network: Any) -> ClassNames:
    """Return the labels in the configuration of `network`. Without any, timm infers ImageNet's from their count."""
    from timm.data.imagenet_info import infer_imagenet_subset

    labels = network.pretrained_cfg.get("label_names")
    if not labels:
        if infer_imagenet_subset(network) is None:
            return tuple((str(index),) for index in range(network.num_classes))
        return _list_imagenet_names(network.num_classes)
    if isinstance(labels, dict):
        labels = [labels.get(index, labels.get(str(index), str(index))) for index in range(network.num_classes)]
    descriptions = network.pretrained_cfg.get("label_descriptions") or {}
    return _complete_class_names([(label, descriptions.get(label, label)) for label in labels])


def _complete_class_names(labels: Sequence[Sequence[str]]) -> ClassNames:
    """Add the synonyms in the `labels` of each output, and ImageNet's names if the outputs are its classes."""
    class_names = tuple(_add_synonyms(names) for names in labels)
    imagenet_names = _list_imagenet_names(len(labels))
    pairs = list(zip(imagenet_names, class_names, strict=False))
    agreement_count = sum(not set(expected).isdisjoint(actual) for expected, actual in pairs)
    if agreement_count < MIN_IMAGENET_AGREEMENT * len(labels):
        return class_names
    return tuple(tuple(dict.fromkeys(expected + actual)) for expected, actual in pairs)


def _list_imagenet_names(class_count: int) -> ClassNames:
    """Return the names of the ImageNet label set that has `class_count` classes, or none if there is no such set."""
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": class_count})
    if subset is None:
        return ()
    info = ImageNetInfo(subset)
    return tuple(_add_synonyms((label, info.label_name_to_description(label))) for label in info.label_names())


def _add_synonyms(labels: Sequence[str]) -> tuple[str, ...]:
    """Return `labels` and the comma-separated parts of each, without duplicates."""
    names = (name.strip() for label in map(str, labels) for name in (label, *label.split(",")))
    return tuple(dict.fromkeys(filter(None, names)))
