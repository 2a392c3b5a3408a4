"""Classifiers of any form give the logits of the network in them, and a digest that follows its weights."""

import pickle
from collections import namedtuple
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch import nn
from torch.nn.utils import prune

import bench
from bench import Batch, kit
from bench.core.dataset import Split
from bench.evaluation.conformance import build_linear_model
from bench.models.acceleration import get_search_model
from bench.models.loading import load_target
from bench.models.outputs import call_in_batches
from bench.models.validation import is_near_chance
from bench.plugins import specs
from bench.targets.datasets.mnist import MNIST
from bench.utils import hashing

CPU = torch.device("cpu")
Pair = namedtuple("Pair", ["features", "scores"])

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")


@dataclass
class Result:
    scores: torch.Tensor


class Head(nn.Module):
    def __init__(self, network, head):
        super().__init__()
        self.network, self.head = network, head

    def forward(self, images):
        return self.head(self.network(images))


class Predictor:
    def __init__(self, network):
        self.network = network

    def __call__(self, images):
        return self.network(images)


@cache
def build_dataset(class_count=10):
    pixels, labels = MNIST.load("test")
    test = Split(pixels[labels < class_count], labels[labels < class_count]).first(60)
    return replace(MNIST, classes=MNIST.classes[:class_count], load=lambda split: test)


def load(model, class_count=10):
    return load_target(model, build_dataset(class_count), CPU)


@cache
def fit_network():
    return build_linear_model(MNIST).eval().requires_grad_(False)


@pytest.fixture
def network():
    return deepcopy(fit_network())


@pytest.fixture
def images():
    return build_dataset().load("test").take(slice(7))[0]


@pytest.mark.parametrize(
    "head",
    [
        lambda logits: (logits.repeat(1, 3), logits),
        lambda logits: [logits, logits.softmax(1), logits.argmax(1)],
        lambda logits: {"loss": logits.sum(), "logits": logits, "aux": -logits},
        lambda logits: Pair([logits[:, :4]], logits),
        lambda logits: logits[:, :, None, None],
        lambda logits: logits.squeeze().log_softmax(1) + logits.logsumexp(1, keepdim=True),
        torch.Tensor.double,
        Result,
    ],
)
def test_logits_are_found_and_metadata_is_kept(network, images, head):
    model = Head(network, head)
    model.class_names, model.input_size = tuple((name,) for name in MNIST.classes), 28
    adapted = load(model).model
    for count in (0, 1, 7):
        torch.testing.assert_close(adapted(images[:count]), network(images)[:count], atol=1e-4, rtol=1e-4)
    assert (adapted.class_names, adapted.input_size) == (model.class_names, 28)


def test_ambiguous_logits_are_rejected(network):
    with pytest.raises(bench.UsageError, match="2 different sets of 10 class scores, at 0, 1"):
        load(Head(network, lambda logits: (logits, -logits)))


@pytest.mark.parametrize("head", [lambda z: z, lambda z: z[:, 0], torch.squeeze, lambda z: (50 * z).sigmoid()])
def test_single_output_has_the_result_of_two_logits(network, head):
    def compute_difference(logits):
        return logits[:, 1:2] - logits[:, :1]

    batch = Batch(*build_dataset(2).load("test").take(slice(None)), eps=0.25)
    models = (Head(network, lambda logits: logits[:, :2]), Head(Head(network, compute_difference), head))
    expected, actual = (
        target.model(kit.run_pgd(get_search_model(target), batch, steps=1, step_size=0.25)).argmax(1)
        for target in (load(model, 2) for model in models)
    )
    assert torch.equal(actual, expected)
    assert (expected != batch.labels).any()


def test_ordinary_model_is_not_wrapped_and_keeps_the_digest_of_version_0_1(network):
    target = load(network)
    outputs = (network(target.sample_inputs) * 100).round().long().tolist()
    expected = hashing.hash_values(hashing.hash_tensors(network.state_dict()), hashing.hash_code([]), outputs)
    assert (type(target.model), target.digest) == (nn.Sequential, expected)


def prune_network(network):
    prune.l1_unstructured(network.requires_grad_()[-1], "weight", 0.1)
    return network


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: lambda images: network(images),
        lambda network: torch.no_grad()(lambda images: network(images).numpy()),
        lambda network: partial(torch.func.functional_call, network, {}),
        lambda network: network.forward,
        Predictor,
        prune_network,
        lambda network: torch.ao.quantization.quantize_dynamic(network, {nn.Linear}, torch.qint8),
    ],
)
def test_digest_follows_a_change_of_weights_that_the_outputs_hide(network, wrap):
    changed = deepcopy(network)
    changed[-1].bias += 1e-6 * (1 + changed[-1].bias.abs())
    first, second, third = (load(wrap(deepcopy(model))).digest for model in (network, network, changed))
    assert first == second != third


def test_callable_runs_in_eval_mode_and_is_not_modified(network, images):
    model = nn.Sequential(nn.Dropout(0.5), network).train().requires_grad_()
    assert torch.equal(load(lambda batch: model(batch)).model(images), network(images))
    assert all(layer.training for layer in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_int8_model_scores_each_image_alone_and_can_be_pickled(network, images):
    quantized = torch.ao.quantization.quantize_dynamic(network, {nn.Linear}, torch.qint8)
    model = pickle.loads(pickle.dumps(load(quantized).model))
    images = images * torch.linspace(0.2, 1, 7).view(-1, 1, 1, 1)
    assert torch.equal(model(images), torch.cat([quantized(image[None]) for image in images]))


def test_exported_model_may_return_a_tuple(network, images):
    model = Head(network, lambda logits: (logits[:, :3], logits))
    torch.export.save(torch.export.export(model, (images[:3],)), "lr=0.1 12:30.pt2")
    torch.testing.assert_close(load("lr=0.1 12:30.pt2").model(images), network(images))


def save_onnx(network, path, shape, **options):
    """Write the linear `network` as a graph with a label output and a logits output."""
    nodes = [
        helper.make_node("Flatten", ["images"], ["pixels"]),
        helper.make_node("Gemm", ["pixels", "weight", "bias"], ["scores"], transB=1),
        helper.make_node("ArgMax", ["scores"], ["label"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(name) for name in ("label", "scores")],
        [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in network[-1].state_dict().items()],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path, **options)
    return path


@pytest.mark.parametrize("shape", [("n", 1, 28, 28), (1, 1, 28, 28), (3, 28, 28, 1), (None, 784)])
def test_onnx_model_has_the_logits_of_its_network(network, images, shape):
    model = pickle.loads(pickle.dumps(load(save_onnx(network, "model.ONNX", shape)).model))
    torch.testing.assert_close(model(images), network(images), atol=1e-4, rtol=1e-4)


def test_onnx_digest_follows_external_weights(network):
    digests = set()
    for directory in ("a", "b"):
        Path(directory).mkdir()
        network[-1].weight[0, 0] += 1e-3
        options = {"save_as_external_data": True, "location": "model.onnx.data"}
        digests.add(load(save_onnx(network, f"{directory}/model.onnx", ("n", 784), **options)).digest)
    assert len(digests) == 2


def test_black_box_attack_runs_on_onnx_and_int8_and_white_box_rows_are_marked(network, run, command):
    path = save_onnx(network, "model.onnx", ("n", 1, 28, 28))
    quantized = torch.ao.quantization.quantize_dynamic(network, {nn.Linear}, torch.qint8)
    expected, *rows = (run("square:queries=30", target=target, samples=10) for target in (network, path, quantized))
    assert [row.success_rate for row in rows] == pytest.approx([expected.success_rate] * 2, abs=10)
    assert expected.success_rate > expected.clean_error
    assert "use square" in run("fgsm", target=path, samples=10).warning
    assert "confirms 10 of the 10" in command("verify", rows[0].run_id, "--target", path).err


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("page.onnx", "cannot load page.onnx as an ONNX model"),
        ("lr=0.1/none.onnx", "there is no file lr=0.1/none.onnx"),
        ("12:30/lr=0.1.pth", "bench.load_into"),
        ("12:30/none.py:load", "there is no file 12:30/none.py"),
        ("timm:", "must be timm:NAME"),
        (nn.Linear, "got the class Linear"),
        (3, "got int"),
    ],
)
def test_invalid_target_is_rejected_with_the_cause(target, cause):
    Path("page.onnx").write_text("<html>")
    with pytest.raises(bench.UsageError, match=cause):
        load(target)


@pytest.mark.parametrize("directory", ["lr=0.1", "12:30", "run:lr=0.1,wd=0"])
def test_path_may_contain_separators_of_a_spec(directory):
    Path(directory).mkdir()
    Path(directory, "a.py").touch()
    spec = specs.parse_spec(f"{directory}/a.py:load:path=[{directory}/w.pt2]")
    assert spec == (f"{directory}/a.py", "load", {"path": f"{directory}/w.pt2"})
    assert not specs.is_path(f"{directory}/a.py:load:path=w.pt2")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("apgd", "'torchattacks/apgd'"), ("DeepFool", "'foolbox/deepfool' or 'torchattacks/deepfool'"), ("PGD", "'pgd'")],
)
def test_unknown_attack_suggests_the_library_attack(command, name, expected):
    outcome = command("run --dataset mnist --attack", name)
    assert (outcome.status, f"{expected}?" in outcome.err.partition("Did you mean ")[2]) == (2, True)


@given(st.integers(0, 20), st.integers(1, 6), st.integers(0, 5))
def test_call_in_batches_is_the_identity_within_the_limits(image_count, min_batch_size, extra_size):
    def squeeze(batch):
        assert min_batch_size <= len(batch) <= min_batch_size + extra_size
        return batch.squeeze()

    values = torch.arange(2.0 * image_count).view(image_count, 2)
    assert torch.equal(call_in_batches(squeeze, values, min_batch_size, min_batch_size + extra_size), values)


@pytest.mark.parametrize(
    ("correct_count", "image_count", "class_count", "expected"),
    [
        (40, 200, 10, True),
        (41, 200, 10, False),
        (112, 200, 2, True),
        (120, 200, 2, False),
        (0, 8, 2, True),
        (3, 4, 2, False),
        (120, 200, 3, False),
        (1, 48, 1000, True),
        (0, 12, 1000, True),
        (4, 48, 1000, False),
        (0, 1, 1000, False),
    ],
)
def test_near_chance_depends_on_the_class_and_image_counts(correct_count, image_count, class_count, expected):
    assert is_near_chance(correct_count, image_count, class_count) == expected


@given(st.integers(1, 200), st.integers(2, 30_000))
def test_perfect_model_is_never_near_chance(image_count, class_count):
    assert not is_near_chance(image_count, image_count, class_count)


def test_validation_of_large_images_takes_few_passes():
    pass_counts = []

    def classify(images):
        pass_counts.append(len(images))
        return 20 * images.flatten(1)[:, :1000].flip(1)

    labels = torch.arange(300)
    pixels = torch.zeros(300, 3 * 72 * 72, dtype=torch.uint8).scatter_(1, 999 - labels[:, None], 255)
    test = Split(pixels.view(300, 3, 72, 72), labels)
    dataset = replace(MNIST, shape=(3, 72, 72), classes=tuple(map(str, range(1000))), load=lambda split: test)
    assert load_target(classify, dataset, CPU).masking is None
    assert sum(pass_counts) < 800
