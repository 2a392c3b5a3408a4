"""The Madry challenges' models and TRADES: parsing, conversion, validation and caching."""

import csv
import hashlib
import importlib.util
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from bench import kit
from bench.plugins import registry
from bench.targets.classifiers import madry, tensorflow_checkpoint
from bench.targets.classifiers.madry_networks import CIFAR10Network, MNISTNetwork
from bench.targets.datasets.mnist import MNIST

INDEX_PATH = Path(__file__).parents[4] / "shared/checkpoints/madry-mnist-secret/checkpoint-99900.index"


def test_published_index_is_decoded(shared):
    with (INDEX_PATH.parent / "index_decoded.tsv").open() as file:
        expected = list(csv.reader(file, delimiter="\t"))[1:]
    assert expected == [
        [name, str(entry.dtype), str(list(entry.shape)), str(entry.offset), str(entry.size), f"{entry.checksum:08x}"]
        for name, entry in tensorflow_checkpoint.read_index(INDEX_PATH.read_bytes()).items()
    ]


@pytest.mark.skipif(not INDEX_PATH.exists(), reason="needs the index in ../shared")
@given(offset=st.integers(0, 943), byte=st.integers(0, 255))
def test_corrupt_index_parses_or_raises_value_error(offset, byte):
    table = bytearray(INDEX_PATH.read_bytes())
    table[offset] = byte
    try:
        entries = tensorflow_checkpoint.read_index(bytes(table))
    except ValueError as error:
        assert str(error)
    else:
        assert all(entry.size >= 0 for entry in entries.values())


def test_networks_have_the_published_sizes():
    assert sum(weight.numel() for weight in MNISTNetwork().parameters()) == 3_274_634
    with torch.device("meta"):
        network = CIFAR10Network()
    assert sum(weight.numel() for weight in network.parameters()) == 45_901_914
    assert len(dict(network.iterate_variables())) == 157


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs `pip install tensorflow-cpu`")
@pytest.mark.parametrize(("name", "network_class"), [("mnist", MNISTNetwork), ("cifar10", CIFAR10Network)])
def test_converted_network_matches_tensorflow(name, network_class):
    subprocess.run([sys.executable, Path(__file__).with_name("tensorflow_challenges.py"), name, "."], check=True)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in Path("models").rglob("*"):
            archive.write(path)
    network, reference = (
        network_class().eval(),
        {key: torch.tensor(value) for key, value in np.load("reference.npz").items()},
    )
    madry.load_archive_into(network, buffer.getvalue())
    images = reference["images"].permute(0, 3, 1, 2)
    logits, images = network(images), images.double().requires_grad_()
    double_logits = network.double()(images)
    (gradient,) = torch.autograd.grad((double_logits[:, 0] - double_logits[:, 1]).sum(), images)
    for actual, expected in ((logits, reference["logits"]), (gradient.permute(0, 2, 3, 1), reference["gradient"])):
        error = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        print(name, error.tolist())
        assert error.max() <= 1e-4


@pytest.fixture(scope="module")
def trained_network():
    """The challenge's MNIST network, trained on the images that the first load validates."""
    torch.manual_seed(0)
    network, (images, labels) = MNISTNetwork(), MNIST.load("test").take(slice(500))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    network.to(memory_format=torch.channels_last)
    while (network(images).argmax(1) == labels).float().mean() < 0.98:
        for indices in torch.randperm(500).split(50):
            optimizer.zero_grad()
            cross_entropy(network(images[indices]), labels[indices]).backward()
            optimizer.step()
    return network.to(memory_format=torch.contiguous_format)


def build_archive(network, data_size=None):
    """The real index, and a data file with this network's weights at the real offsets."""
    data, entries = bytearray(39_295_624), tensorflow_checkpoint.read_index(INDEX_PATH.read_bytes())
    for name, weight in network.iterate_variables():
        variable = weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight.t()
        data[entries[name].offset : entries[name].offset + entries[name].size] = variable.detach().numpy().tobytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.write(INDEX_PATH, f"models/secret/{INDEX_PATH.name}")
        archive.writestr("__MACOSX/models/secret/._checkpoint-99900.index", b"")
        archive.writestr("models/secret/checkpoint-99900.data-00000-of-00001", bytes(data[:data_size]))
    return buffer.getvalue()


@pytest.fixture
def publish(shared, server, monkeypatch):
    """Makes an archive the published one, on the loopback server."""

    def publish(content):
        checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"

        def build_release(name, _, accuracy):
            return madry.Release(MNIST, name, server.url, checksum, accuracy)

        monkeypatch.setattr(madry, "_build_mnist_release", build_release)
        return content

    return publish


def test_madry_is_downloaded_validated_and_converted_once(command, publish, server, trained_network, data):
    server.bodies = [b"<html>Too many downloads</html>", publish(build_archive(trained_network))]
    line = "run --attack fgsm --dataset mnist --target madry --samples 20"
    assert f"put it at {data / 'madry-mnist-secret.zip'}" in command(line).err
    assert not list(data.iterdir())
    assert "Checking the converted model" in command(line).err
    (data / "madry-mnist-secret.zip").unlink()
    second_outcome = command(line)
    assert (
        second_outcome.status,
        "Checking" in second_outcome.err,
        "reusing" in second_outcome.err,
        server.requests,
    ) == (0, False, True, 2)
    torch.testing.assert_close(
        registry.load_plugin("targets", "madry", "mnist")().state_dict(), trained_network.state_dict()
    )


def test_local_archive_is_accepted_only_with_the_published_checksum(command, publish, server, trained_network):
    line = "run --attack fgsm --dataset mnist --samples 20 --target"
    Path("secret.zip").write_bytes(publish(build_archive(trained_network)))
    Path("other.zip").write_bytes(build_archive(trained_network, data_size=9))
    assert "other.zip is not the archive that is published" in command(line, "madry:archive=other.zip").err
    assert command(line, "madry:archive=secret.zip").status == command(line, "madry").status == 0
    assert server.requests == 0


@pytest.mark.parametrize(("data_size", "cause"), [(None, "but 98.53% is published"), (700_000, "is truncated")])
def test_invalid_model_is_rejected_and_not_cached(command, publish, data, data_size, cause):
    (data / "madry-mnist-secret.zip").write_bytes(publish(build_archive(MNISTNetwork(), data_size)))
    outcome = command("run --attack fgsm --dataset mnist --target madry")
    assert (outcome.status, cause in outcome.err) == (1, True)
    assert not list(data.glob("*.safetensors"))


def test_trades_has_its_published_accuracy(trades):
    network = registry.load_plugin("targets", trades, "mnist")().eval().to(memory_format=torch.channels_last)
    images, labels = MNIST.load("test").take(slice(None))
    assert (kit.predict_in_chunks(network, images).argmax(1) != labels).sum() == 52


def test_every_target_is_listed_with_its_accuracy_source_and_license(command):
    lines = command("list targets").out.splitlines()
    (family_line,) = [line for line in lines if line.startswith("cifar10/robustbench/")]  # Its models vary in both.
    lines.remove(family_line)
    assert len(lines) == 11
    assert all("% clean" in line and "(MIT)" in line for line in lines)
