"""Fashion-MNIST, CIFAR-100 and the other spellings of MNIST's files."""

import gzip
import hashlib
import io
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from torchvision import datasets

from bench.plugins import registry
from bench.targets.datasets import cifar100, fashion_mnist, mnist

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
IDX_FILES = {"images-idx3-ubyte": bytes(16) + PIXELS[:, :784].tobytes(), "labels-idx1-ubyte": bytes(8) + bytes([3, 8])}


def compute_checksum(content):
    return f"md5:{hashlib.md5(content).hexdigest()}"


def test_sources_match_torchvision():
    assert {f"{name}.gz": checksum for name, checksum in fashion_mnist.ARCHIVE_CHECKSUMS.items()} == {
        name: f"md5:{checksum}" for name, checksum in datasets.FashionMNIST.resources
    }
    assert list(fashion_mnist.MIRRORS) == datasets.FashionMNIST.mirrors
    assert list(fashion_mnist.CLASSES) == datasets.FashionMNIST.classes
    reference, archive = datasets.CIFAR100, cifar100.PYTHON
    assert cifar100.cifar10.MIRRORS[0] + archive.archive == reference.url
    assert archive.archive_checksum == f"md5:{reference.tgz_md5}"
    assert archive.member_template.format("test") == f"{reference.base_folder}/test"
    assert archive.checksums == {name: f"md5:{md5}" for name, md5 in reference.train_list + reference.test_list}


def test_fashion_mnist_is_downloaded_once_and_keeps_mnist_files(server, monkeypatch, data):
    archives = {f"t10k-{name}": gzip.compress(content) for name, content in IDX_FILES.items()}
    monkeypatch.setattr(fashion_mnist, "MIRRORS", (server.url,))
    monkeypatch.setattr(fashion_mnist, "ARCHIVE_CHECKSUMS", {k: compute_checksum(v) for k, v in archives.items()})
    (data / "t10k-labels-idx1-ubyte.gz").write_bytes(b"mnist")
    server.bodies = list(archives.values())
    dataset = registry.load_plugin("datasets", "fashion-mnist")
    assert dataset.find("test") is None
    for pixels, labels in (dataset.load("test"), dataset.load("test")):
        assert np.array_equal(pixels, PIXELS[:, :784].reshape(2, *dataset.shape))
        assert [dataset.classes[label] for label in labels] == ["Dress", "Bag"]
    assert (server.requests, (data / "t10k-labels-idx1-ubyte.gz").read_bytes()) == (2, b"mnist")


def test_cifar100_is_downloaded_once_and_has_fine_labels(server, monkeypatch):
    content, buffer = pickle.dumps({"data": PIXELS, "fine_labels": [0, 99], "coarse_labels": [4, 13]}), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo("cifar-100-python/test")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(
        cifar100, "PYTHON", replace(cifar100.PYTHON, archive_checksum=compute_checksum(buffer.getvalue()))
    )
    server.bodies = [buffer.getvalue()]
    dataset = registry.load_plugin("datasets", "cifar100")
    for pixels, labels in (dataset.load("test"), dataset.load("test")):
        assert np.array_equal(pixels, PIXELS.reshape(2, *dataset.shape))
        assert [dataset.classes[label] for label in labels] == ["apple", "worm"]
    assert (server.requests, len(dataset.classes)) == (1, 100)


@pytest.mark.parametrize(
    ("template", "is_compressed"),
    [
        ("{dotted}", False),
        ("{dotted}.gz", True),
        ("{name}.gz", False),
        ("{name}/{dotted}", False),
        ("mnist/{name}", False),
    ],
)
def test_mnist_file_spellings(monkeypatch, data, template, is_compressed):
    for suffix, content in IDX_FILES.items():
        name, archive = f"train-{suffix}", gzip.compress(content)
        monkeypatch.setitem(mnist.CHECKSUMS, name, (compute_checksum(archive), compute_checksum(content)))
        path = data / template.format(name=name, dotted=name.replace("-idx", ".idx"))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(archive if is_compressed else content)
    assert mnist.MNIST.find("train").labels.tolist() == [3, 8]
