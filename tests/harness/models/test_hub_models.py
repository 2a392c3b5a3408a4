"""`timm:NAME` and `hf:NAME` have the logits of their libraries' own pipelines."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import huggingface_hub.constants
import pytest
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from torchvision.transforms.v2.functional import center_crop, pil_to_tensor, resize

import bench
from bench.core.dataset import Split
from bench.models.building import build_model
from bench.models.loading import load_target
from bench.targets.datasets.mnist import MNIST

CPU = torch.device("cpu")
USER_HUB_CACHE = Path(huggingface_hub.constants.HF_HUB_CACHE).resolve()
TENCH_NAMES = ("n01440764", "tench, Tinca tinca", "tench", "Tinca tinca")


def read_photo():
    """Return an ImageNet image of class 243 from foolbox's samples, at a size that no model takes."""
    return Image.open(files("foolbox") / "data/imagenet_00_243.jpg").convert("RGB").resize((400, 300))


def convert_to_batch(photo):
    return pil_to_tensor(photo)[None] / 255


def save_tiny_vit(directory, model_class="ViTForImageClassification"):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, id2label={0: "cat, feline", 1: "dog"}, **sizes)
    getattr(transformers, model_class)(config).save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)
    return f"hf:{directory}"


@torch.no_grad()
def test_timm_model_matches_its_transform(hub_models):
    model, photo = build_model("timm:resnet18.a1_in1k", "images", CPU)[1], read_photo()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    expected = model.network(transform(photo)[None])
    torch.testing.assert_close(model(convert_to_batch(photo)), expected, atol=0.15, rtol=0)
    cropped = center_crop(resize(photo, 235, Image.BICUBIC), 224)
    torch.testing.assert_close(model(convert_to_batch(cropped)), expected, atol=1e-4, rtol=0)
    assert (model.input_size, len(model.class_names), model.class_names[0]) == (224, 1000, TENCH_NAMES)
    assert int(expected.argmax()) == 243


def test_transformers_model_matches_its_processor(monkeypatch):
    if not isinstance(try_to_load_from_cache("microsoft/resnet-50", "model.safetensors", USER_HUB_CACHE), str):
        pytest.skip("needs the models that `python tests/fetch_models.py` downloads")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(USER_HUB_CACHE))
    model, photo = build_model("hf:microsoft/resnet-50", "images", CPU)[1], read_photo()
    expected = model.network(**model.processor(photo, return_tensors="pt")).logits
    images = convert_to_batch(photo).requires_grad_()
    logits = model(images)
    torch.testing.assert_close(logits, expected, atol=0.25, rtol=0)
    assert torch.autograd.grad(logits[0, 243], images)[0].any()
    cropped = center_crop(resize(pil_to_tensor(photo), 256, Image.BICUBIC), 224)
    torch.testing.assert_close(model(cropped[None] / 255), expected, atol=1e-3, rtol=0)
    assert (model.input_size, model.class_names[0], int(expected.argmax())) == (224, TENCH_NAMES, 243)


def test_local_transformers_model_has_a_gradient_and_a_digest_of_its_files():
    spec = save_tiny_vit("lr=0.1")
    pixels = torch.randint(256, (4, 1, 28, 28), dtype=torch.uint8)
    labels = build_model(spec, "images", CPU)[1](pixels / 255).argmax(1)
    dataset = replace(MNIST, classes=("cat", "dog"), load=lambda split: Split(pixels, labels))
    first, second = (load_target(spec, dataset, CPU) for _ in range(2))
    assert (first.model.class_names, first.model.input_size) == ((("cat, feline", "cat", "feline"), ("dog",)), 32)
    assert (first.name, first.masking, first.digest) == (spec, None, second.digest)
    path = Path("lr=0.1/preprocessor_config.json")
    path.write_text(path.read_text().replace("0.5", "0.49"))
    assert load_target(spec, dataset, CPU).digest != first.digest


def test_transformers_network_is_a_target_without_a_wrapper():
    network = build_model(save_tiny_vit("vit"), "images", CPU)[1].network
    pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    logits = network(pixels / 255).logits
    dataset = replace(MNIST, shape=(3, 32, 32), classes=("a", "b"), load=lambda split: Split(pixels, logits.argmax(1)))
    assert torch.equal(load_target(network, dataset, CPU).model(pixels / 255), logits)


def test_local_timm_model_keeps_its_labels():
    network = timm.create_model("test_resnet", num_classes=2)
    timm.models._hub.save_for_hf(network, "tuned", {"label_names": ["cat", "dog"]}, safe_serialization=True)
    assert build_model("timm:tuned", "images", CPU)[1].class_names == (("cat",), ("dog",))


def test_backbone_without_a_trained_head_is_rejected():
    with pytest.raises(bench.UsageError, match=r"no weights for classifier\.bias"):
        build_model(save_tiny_vit("backbone", "ViTModel"), "images", CPU)


@pytest.mark.parametrize("spec", ["timm:resnet17", "timm:resnet18.a1_in1k", "hf:nobody/nothing"])
def test_unavailable_model_is_a_usage_error(command, spec):
    outcome = command("run --attack fgsm --dataset mnist --target", spec)
    assert (outcome.status, f"cannot load {spec}" in outcome.err) == (2, True)
