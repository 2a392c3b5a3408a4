"""The data sets load from every documented location, and download what is missing."""

import gzip
import hashlib
import io
import pickle
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench import BenchError
from bench.targets.datasets import cifar10, mnist

PIXELS = np.arange(2 * 3072).astype(np.uint8).reshape(2, 3072)
BINARY = np.column_stack([[3, 8], PIXELS]).astype(np.uint8).tobytes()
PICKLED = pickle.dumps({"data": PIXELS, "labels": [3, 8]})


def compute_checksum(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def build_archive(name, content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def tiny_cifar(monkeypatch, server):
    """Both archive formats, with two images instead of the official ones. Returns their archives."""
    archives = {}
    for name, content in (("BINARY", BINARY), ("PYTHON", PICKLED)):
        archive_format = getattr(cifar10, name)
        archives[name] = build_archive(archive_format.member_template.format("test_batch"), content)
        tiny = replace(
            archive_format,
            archive_checksum=compute_checksum(archives[name]),
            checksums={"test_batch": compute_checksum(content)},
        )
        monkeypatch.setattr(cifar10, name, tiny)
    return archives


def assert_is_tiny_split(split):
    assert split.labels.tolist() == [3, 8]
    assert np.array_equal(split.pixels, PIXELS.reshape(2, 3, 32, 32))


def test_mnist_test_split_is_bundled():
    pixels, labels = mnist.MNIST.load("test")
    assert pixels.shape == (10_000, 1, 28, 28)
    assert labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_official_training_files_load(full_data):
    pixels, labels = cifar10.CIFAR10.load("train")
    assert labels.bincount().tolist() == [5000] * 10
    assert (labels[0], pixels[0, :, 0, 0].tolist()) == (6, [59, 62, 63])
    assert mnist.MNIST.load("train").labels[:5].tolist() == [5, 0, 4, 1, 9]


@pytest.mark.parametrize("unpacked", [False, True])
def test_mnist_is_read_from_a_torchvision_root(full_data, unpacked):
    raw = full_data / "MNIST/raw"
    raw.mkdir(parents=True)
    for archive in list(full_data.glob("train-*.gz")):
        content = archive.read_bytes()
        (raw / (archive.stem if unpacked else archive.name)).write_bytes(
            gzip.decompress(content) if unpacked else content
        )
        archive.unlink()
    assert len(mnist.MNIST.load("train").labels) == 60_000


def test_cifar_is_downloaded_once(tiny_cifar, server):
    server.bodies = [tiny_cifar["BINARY"]]
    assert_is_tiny_split(cifar10.CIFAR10.load("test"))
    assert_is_tiny_split(cifar10.CIFAR10.load("test"))
    assert server.requests == 1


@pytest.mark.parametrize("unpacked", [False, True])
def test_cifar_is_read_from_a_torchvision_root(tiny_cifar, data, unpacked):
    (data / "cifar-10-batches-py").mkdir()
    name = "cifar-10-batches-py/test_batch" if unpacked else "cifar-10-python.tar.gz"
    (data / name).write_bytes(PICKLED if unpacked else tiny_cifar["PYTHON"])
    assert_is_tiny_split(cifar10.CIFAR10.load("test"))


def test_pickle_with_the_wrong_checksum_is_not_loaded(tiny_cifar, data):
    class Marker:
        def __reduce__(self):
            return Path.touch, (Path("opened"),)

    (data / "cifar-10-batches-py").mkdir()
    (data / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(BenchError):
        cifar10.CIFAR10.load("test")
    assert not Path("opened").exists()


def test_failed_download_reports_the_url_and_destination(command, server, data):
    outcome = command("run --attack adaptive-gan --attack pgd --dataset cifar10")
    assert (outcome.status, outcome.out) == (1, "")
    assert f"Get {server.url}cifar-10-binary.tar.gz and put it at {data / 'cifar-10-binary.tar.gz'}" in outcome.err
