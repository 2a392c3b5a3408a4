"""The models of MadryLab's challenges. `bench list targets` prints the docstrings of the last six functions."""

import io
import logging
import math
import zipfile
import zlib
from dataclasses import dataclass

from torch import nn

from bench.core.dataset import Dataset
from bench.kit.batching import predict_in_chunks
from bench.utils import weights
from bench.utils.downloads import ANY_ZIP, fetch_file, matches_checksum
from bench.utils.errors import BenchError, UsageError, describe_exception
from bench.utils.files import ensure_file_exists, ensure_writable_directory, get_data_directory

from ..datasets.cifar10 import CIFAR10
from ..datasets.mnist import MNIST
from . import tensorflow_checkpoint
from .madry_networks import CIFAR10Network, MNISTNetwork, Network, load_tensorflow_weights

logger = logging.getLogger(__name__)


VALIDATION_IMAGE_COUNT = 500
MAX_STANDARD_ERRORS = 4
"""The tolerance between the measured accuracy and the published one."""
MAX_UNPACKED_BYTES = 1_000_000_000
GITHUB_URL = "https://github.com/MadryLab/mnist_challenge_models/raw/master/{}.zip"
DROPBOX_URL = "https://www.dropbox.com/s/{}.zip?dl=1"


@dataclass(frozen=True)
class Release:
    """A published zip archive of a TensorFlow checkpoint.

    Attributes:
        dataset: The data set of the challenge.
        name: The model's name in the challenge.
        url: The address of the archive.
        checksum: The checksum of the archive.
        accuracy: The published clean accuracy, in percent.
    """

    dataset: Dataset
    name: str
    url: str
    checksum: str
    accuracy: float

    def load(self, archive: str | None) -> nn.Module:
        """Return the model. The first call converts the checkpoint, validates its accuracy and caches the weights.

        Args:
            archive: The path of a local copy of the archive, or None to use the cache or else download it.

        Raises:
            UsageError: If `archive` is missing or has the wrong checksum.
            BenchError: If the download or the conversion fails, or the accuracy differs from the published one.
        """
        network = (MNISTNetwork if self.dataset is MNIST else CIFAR10Network)().eval()
        cache_path = get_data_directory() / f"madry-{self.dataset.name}-{self.name}.safetensors"
        if archive is None and cache_path.is_file():
            return weights.load_into(network, cache_path)
        ensure_writable_directory(cache_path.parent)
        if archive is None:
            archive_path = cache_path.with_suffix(".zip")
            content = fetch_file(archive_path.name, self.checksum, [self.url])
        else:
            archive_path = ensure_file_exists(archive)
            content = archive_path.read_bytes()
            if not matches_checksum(content, self.checksum):
                raise UsageError(f"{archive} is not the archive that is published at {self.url}")
        try:
            load_archive_into(network, content)
        except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise BenchError(f"{archive_path} cannot be read ({describe_exception(error)})") from error
        self._validate_accuracy(network)
        weights.write_tensors(cache_path, network.state_dict())
        return network

    def _validate_accuracy(self, network: nn.Module) -> None:
        logger.info("Checking the converted model on %s test images, once.", VALIDATION_IMAGE_COUNT)
        images, labels = self.dataset.load("test").take(slice(VALIDATION_IMAGE_COUNT))
        accuracy = 100 * float((predict_in_chunks(network, images).argmax(1) == labels).float().mean())
        standard_error = math.sqrt(self.accuracy * (100 - self.accuracy) / len(labels))
        if abs(accuracy - self.accuracy) > MAX_STANDARD_ERRORS * standard_error:
            raise BenchError(
                f"its accuracy on {len(labels)} test images is {accuracy:.1f}%, but {self.accuracy}% is published"
            )


def load_archive_into(network: Network, archive: bytes) -> None:
    """Load the checkpoint with the highest step number in a zip file into `network`, without writing to disk.

    Raises:
        ValueError: If the archive has no checkpoint, or one that is corrupt or exceeds `MAX_UNPACKED_BYTES`.
        KeyError: If the checkpoint lacks its data file or a variable.
    """
    with zipfile.ZipFile(io.BytesIO(archive)) as zip_file:
        index_names = [name for name in zip_file.namelist() if name.endswith(".index") and "__MACOSX" not in name]
        if not index_names:
            raise ValueError("it contains no .index file")
        index_name = max(index_names, key=lambda name: (len(name), name))
        data_name = index_name.removesuffix("index") + "data-00000-of-00001"
        if any(zip_file.getinfo(name).file_size > MAX_UNPACKED_BYTES for name in (index_name, data_name)):
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
        index, data = tensorflow_checkpoint.read_index(zip_file.read(index_name)), zip_file.read(data_name)
    load_tensorflow_weights(network, lambda name: tensorflow_checkpoint.read_tensor(index[name], data))


def _build_mnist_release(name: str, checksum: str, accuracy: float) -> Release:
    return Release(MNIST, name, GITHUB_URL.format(name), checksum, accuracy)


def _build_cifar10_release(name: str, dropbox_id: str, checksum: str, accuracy: float) -> Release:
    return Release(CIFAR10, name, DROPBOX_URL.format(f"{dropbox_id}/{name}"), checksum, accuracy)


def mnist_secret(archive: str | None = None) -> nn.Module:
    """98.53% clean. The paper's model, from MadryLab/mnist_challenge (MIT)."""
    return _build_mnist_release("secret", "git:d8c1cbea2b5ddd98fbe8b870b00865c60d51f316", 98.53).load(archive)


def mnist_public(archive: str | None = None) -> nn.Module:
    """98.8% clean. The public robust model of MadryLab/mnist_challenge (MIT)."""
    return _build_mnist_release("adv_trained", "git:5522769558a570818f3e79bf465dd7f094f5783a", 98.8).load(archive)


def mnist_natural(archive: str | None = None) -> nn.Module:
    """99.2% clean. The undefended model of MadryLab/mnist_challenge (MIT)."""
    return _build_mnist_release("natural", "git:464dce662b07446b47bcef3f93245afebdb4e197", 99.2).load(archive)


def cifar10_secret(archive: str | None = None) -> nn.Module:
    """87.14% clean. The paper's model, from MadryLab/cifar10_challenge (MIT)."""
    checksum = "sha256:555be6e892372599380c9da5d5f9802f9cbd098be8a47d24d96937a002305fd4"
    return _build_cifar10_release("secret", "ywc0hg8lr5ba8zd", checksum, 87.14).load(archive)


def cifar10_public(archive: str | None = None) -> nn.Module:
    """87.3% clean. The public robust model of MadryLab/cifar10_challenge (MIT)."""
    return _build_cifar10_release("adv_trained", "g4b6ntrp8zrudbz", ANY_ZIP, 87.3).load(archive)


def cifar10_natural(archive: str | None = None) -> nn.Module:
    """95.2% clean. The undefended model of MadryLab/cifar10_challenge (MIT)."""
    checksum = "sha256:6af2addfc5bc75e3b16b8654c907a8dfaebeffc600871115460063ade1cd1ee7"
    return _build_cifar10_release("natural", "cgzd5odqoojvxzk", checksum, 95.2).load(archive)
