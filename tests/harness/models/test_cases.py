"""Each model in ../shared/cases has the result of the classifier that it wraps, or is rejected with the cause."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import bench
from bench import Batch, kit
from bench.core.dataset import Split
from bench.models import sample_sizes
from bench.models.acceleration import get_search_model
from bench.models.loading import load_target
from bench.targets.datasets.mnist import MNIST

CPU = torch.device("cpu")
FGSM_SUCCESS_COUNT = 11
"""Of the first 100 MNIST images at linf 0.1, for the unwrapped classifier."""

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*quantize")


@cache
def load_test_split():
    return MNIST.load("test")


@pytest.fixture
def load_case(shared, monkeypatch):
    """Loads a case with the sample sizes of large images, which are the smaller ones."""
    monkeypatch.setattr(sample_sizes, "SMALL_IMAGE_SIZES", sample_sizes.LARGE_IMAGE_SIZES)

    def load(spec, class_count=10):
        pixels, labels = load_test_split()
        test = Split(pixels[labels < class_count], labels[labels < class_count]).first(16)
        dataset = replace(MNIST, classes=MNIST.classes[:class_count], load=lambda split: test)
        file, _, settings = spec.partition(":")
        path = shared / f"cases/{file}.py"
        if file == "few_classes":  # It imports two internal modules by former names.
            source = path.read_text().replace("from bench import", "from bench.plugins import")
            path = Path("few_classes.py")
            path.write_text(source.replace("bench.dataset ", "bench.core.dataset "))
            monkeypatch.syspath_prepend(shared / "cases")
        return load_target(f"{path}:load:{settings}", dataset, CPU)

    return load


def count_fgsm_successes(target, images, labels, eps=0.1):
    adversarial = kit.run_pgd(get_search_model(target), Batch(images, labels, eps=eps), steps=1, step_size=eps)
    return int((target.model(adversarial).argmax(1) != labels).sum())


@pytest.mark.parametrize(
    "spec",
    [
        *(f"structured_outputs:kind={kind}" for kind in ("tuple", "dict", "object")),
        *(f"wrappers:kind={kind}" for kind in ("data_parallel", "weight_norm", "pruned", "in_place", "plain_callable")),
        *(f"precision:kind={kind}" for kind in ("half", "half_cast", "double_cast")),
        *(f"batch_of_one_or_none:idiom={idiom}" for idiom in ("squeeze", "view")),
        *(f"checkpoint_layouts:layout={layout}" for layout in ("lightning", "compile_of_ddp", "ddp_of_compile")),
        *(f"checkpoint_layouts:layout={layout}" for layout in ("numpy_metric", "namespace")),
        "legacy_checkpoint",
        *(f"nan_gradient:front={front}" for front in ("sqrt", "clamp")),
        *(f"probability_heads:head={head}" for head in ("vote", "twice", "log_of_twice", "sigmoid")),
        *(f"logit_scale:scale={scale}" for scale in (0.001, 3, 100)),
    ],
)
def test_case_has_the_rate_of_the_unwrapped_model(load_case, spec):
    target = load_case(spec)
    images, labels = load_test_split().take(slice(100))
    assert (count_fgsm_successes(target, images, labels), target.masking) == (FGSM_SUCCESS_COUNT, None)
    assert target.model(images[:1].clone()).shape == (1, 10)


@pytest.mark.parametrize("spec", ["wrappers:kind=compiled", "precision:kind=autocast", "precision:kind=int8"])
def test_slow_case_has_the_predictions_of_the_unwrapped_model(load_case, monkeypatch, spec):
    few_images = sample_sizes.SampleSizes(1, 2, 4, 2, 2, ())
    monkeypatch.setattr(sample_sizes, "SMALL_IMAGE_SIZES", few_images)
    images, labels = load_test_split().take(slice(8))
    with torch.compiler.set_stance("force_eager"):
        target = load_case(spec)
        assert torch.equal(target.model(images).argmax(1), labels)
    assert ("gradient is zero" in str(target.masking)) == spec.endswith("int8")


@pytest.mark.parametrize("output_count", [1, 2, 3])
def test_few_classes_have_the_rate_of_plain_pytorch(load_case, output_count):
    class_count = max(2, output_count)
    pixels, labels = load_test_split()
    images, labels = Split(pixels[labels < class_count], labels[labels < class_count]).take(slice(50))
    network = load_case("wrappers:kind=in_place").model[1].double()
    inputs = images.double().requires_grad_()
    loss = torch.nn.functional.cross_entropy(network(inputs)[:, :class_count], labels)
    adversarial = (inputs + 0.2 * torch.autograd.grad(loss, inputs)[0].sign()).clamp(0, 1)
    expected = int((network(adversarial)[:, :class_count].argmax(1) != labels).sum())
    target = load_case(f"few_classes:classes={output_count}", class_count)
    assert count_fgsm_successes(target, images, labels, eps=0.2) == pytest.approx(expected, abs=1)
    assert expected > 0


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("checkpoint_layouts:layout=last_and_best", "key='last' or key='best'"),
        ("checkpoint_layouts:layout=raw_and_ema", "key='state_dict' or key='state_dict_ema'"),
        ("few_classes:classes=1", r"shape \(4, 10\), but returned \(4, 1\)"),
        *((f"randomized_defense:kind={kind}", "pass --eot N") for kind in ("noise", "dropout", "coin")),
    ],
)
def test_ambiguous_case_is_rejected_with_the_cause(load_case, spec, cause):
    with pytest.raises(bench.UsageError, match=cause):
        load_case(spec)


def test_misleading_gradient_is_repaired_and_differs_from_its_bpda_variant(load_case):
    masked, bpda = (load_case(f"misleading_gradient:straight_through={value}") for value in (False, True))
    images, labels = load_test_split().take(slice(100))
    assert "straight-through-round" in masked.repairs.names
    assert count_fgsm_successes(masked, images, labels, 0.2) == count_fgsm_successes(bpda, images, labels, 0.2)
    assert masked.name != bpda.name
