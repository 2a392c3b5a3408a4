"""Every form of the same images loads as the same dataset, and an invalid one is rejected with its cause."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from bench import Split, UsageError
from bench.data import sources
from bench.data.loading import load_dataset
from bench.targets.datasets.mnist import MNIST
from bench.utils import hashing

CLASSES = ("Cat", "dog", "train")
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), dtype=np.uint8)
LABELS = np.repeat(range(3), 2)
NCHW = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


def write_directory(root, images=IMAGES, suffix=".png"):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (Path(root) / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root) / CLASSES[label] / f"{index}{suffix}")
    return str(root)


def read_all(dataset_input, image_size=None):
    dataset = load_dataset(dataset_input, image_size)
    split = dataset.load_test_subset(dataset.test_size)
    return split.pixels[:], split.labels.tolist()


def assert_has_images(dataset_input, expected=NCHW):
    pixels, labels = read_all(dataset_input)
    assert (pixels.dtype, labels) == (torch.uint8, LABELS.tolist())
    assert torch.equal(pixels, expected)


@pytest.mark.parametrize("suffix", [".png", ".PNG", ".Bmp", ".tiff"])
def test_directory_ignores_suffix_case_and_stray_files(suffix):
    write_directory("images", suffix=suffix)
    for name in (".DS_Store", "README.txt", "dog/.DS_Store", "dog/._2.png", "dog/Thumbs.db", "dog/notes.txt"):
        Path("images", name).write_text("not an image")
    for name in (".ipynb_checkpoints", "__MACOSX", "dog/.ipynb_checkpoints"):
        shutil.copytree("images/Cat", Path("images", name))
    assert_has_images("images")
    assert load_dataset("./images/").classes == CLASSES


def test_directory_has_the_order_of_torchvision():
    write_directory("images")
    Path("images/dog/a").mkdir()
    Image.fromarray(IMAGES[0]).save("images/dog/a/0.png")
    Image.fromarray(IMAGES[5]).save("images/dog/10.png")
    reference = ImageFolder("images", v2.PILToTensor())
    pixels, labels = read_all("images")
    assert labels == reference.targets
    assert torch.equal(pixels, torch.stack([image for image, _ in reference]))


@pytest.mark.parametrize("test_name", ["test", "Val"])
def test_split_directories_share_their_classes(test_name):
    write_directory("images/train", 255 - IMAGES)
    write_directory(f"images/{test_name}")
    shutil.rmtree(f"images/{test_name}/Cat")
    dataset = load_dataset("images")
    assert (dataset.classes, read_all("images")[1]) == (CLASSES, [1, 1, 2, 2])
    assert dataset.load("train").pixels[:].sum() == (255 - NCHW).sum()


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_grayscale_modes_give_one_channel(mode):
    gray = IMAGES[..., 0]
    images = {"L": gray, "LA": IMAGES[..., :2], "I;16": gray.astype(np.uint16) * 257}[mode]
    assert_has_images(write_directory("images", images), NCHW[:, :1])


def test_grayscale_image_among_color_images_is_expanded():
    write_directory("images", [IMAGES[0, ..., 0], *IMAGES[1:]])
    assert_has_images("images", torch.cat([NCHW[:1, [0, 0, 0]], NCHW[1:]]))


def test_exif_orientation_is_applied():
    write_directory("images")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(IMAGES[0])).save("images/Cat/0.png", exif=exif)
    assert_has_images("images")


def test_mixed_sizes_need_image_size():
    write_directory("images", [*IMAGES[:5], np.full((30, 20, 3), 7, np.uint8)])
    with pytest.raises(UsageError, match=r"5\.png is 20x30.* is 10x8.*--image-size"):
        load_dataset("images")
    pixels, _ = read_all("images", image_size=8)
    assert torch.equal(pixels[:5], NCHW[:5, :, :, 1:9])
    assert pixels[5].unique().tolist() == [7]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"images": NCHW.numpy() / 255, "labels": LABELS.astype(np.float32)},
        {"images": (IMAGES / 255).astype(np.float16), "labels": np.eye(3)[LABELS]},
        {"images": np.asfortranarray(IMAGES).astype(">i4"), "labels": np.array(CLASSES)[LABELS]},
        {"X_test": IMAGES.astype(np.float32), "y_test": LABELS[:, None], "x_train": IMAGES[:1], "y_train": [0]},
    ],
    ids=["uint8", "nchw-float", "half-one-hot", "fortran-names", "keras"],
)
def test_npz_forms(save, arrays):
    with Path("a=b:c.NPZ").open("wb") as file:
        save(file, **arrays)
    assert_has_images("a=b:c.NPZ")


@pytest.mark.parametrize(
    "build_input",
    [
        lambda: ((NCHW / 255).requires_grad_(), torch.tensor(LABELS)),
        lambda: [IMAGES, LABELS.tolist()],
        lambda: {"images": IMAGES, "labels": LABELS},
        lambda: {"test": TensorDataset(NCHW / 255, torch.tensor(LABELS)), "train": (IMAGES, LABELS)},
        lambda: [{"image": Image.fromarray(image), "label": LABELS[index]} for index, image in enumerate(IMAGES)],
        lambda: Subset(ImageFolder(write_directory("images")), range(6)),
        lambda: replace(MNIST, load=lambda split: Split(NCHW, torch.tensor(LABELS))),
        lambda: Path(write_directory("images")),
    ],
)
def test_python_forms(build_input):
    assert_has_images(build_input())


def test_function_takes_settings():
    np.save("images.npy", IMAGES)
    Path("data.py").write_text(
        "import numpy as np\ndef load(count: int = 1):\n    return np.load('images.npy'), np.arange(6) // count\n"
    )
    assert_has_images("data.py:load:count=2")


def test_floats_between_levels_are_not_rounded():
    images = torch.rand(6, 3, 8, 10)
    actual, _ = load_dataset((images, LABELS)).load_test_subset(6).take(slice(None))
    assert torch.allclose(actual, images, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("dataset_input", "message"),
    [
        (((NCHW / 255 - 0.5) / 0.25, LABELS), "move the normalization into the model"),
        (TensorDataset(NCHW / 127.5 - 1, torch.tensor(LABELS)), "move the normalization into the model"),
        ((NCHW * torch.nan, LABELS), "got nan"),
        ((IMAGES, LABELS[:5]), "6 images, but 5 labels"),
        ((IMAGES, LABELS - 1), "got -1"),
        ((IMAGES, LABELS * 1e9), "from 0 to 99,999"),
        ((IMAGES, LABELS / 2), "got 0.5"),
        ((IMAGES.reshape(6, -1), LABELS), r"got \(6, 240\)"),
        ((IMAGES[:, :3], LABELS), "ambiguous"),
        ((IMAGES[:0], LABELS[:0]), r"got \(0, 8"),
        ({"data": IMAGES}, "named images and labels.* got data"),
        (NCHW, "pair of images and labels"),
        (DataLoader([1]), "DataLoader's dataset"),
        ("missing/images", "no file or directory missing/images"),
        ("mnsit", "Did you mean 'mnist'"),
    ],
)
def test_invalid_input_is_rejected(dataset_input, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(dataset_input)


def test_random_transform_is_rejected():
    with pytest.raises(UsageError, match="random transforms"):
        load_dataset(ImageFolder(write_directory("images"), v2.RandomCrop(4)))


def test_invalid_files_are_rejected():
    np.savez("pickled.npz", images=IMAGES.astype(object), labels=LABELS)
    np.savez("corrupt.npz", images=IMAGES, labels=LABELS)
    content = bytearray(Path("corrupt.npz").read_bytes())
    content[1000] ^= 1
    Path("corrupt.npz").write_bytes(content)
    write_directory("only/train")
    write_directory("images")
    Path("images/dog/2.png").write_bytes(b"")
    messages = {
        "pickled.npz": "pickled objects",
        "corrupt.npz": "Bad CRC",
        "only": "pass --dataset .*train",
        "only/train/dog": "a subdirectory of images for each class",
        "images": r"cannot read .*2\.png",
    }
    for path, message in messages.items():
        with pytest.raises(UsageError, match=message):
            load_dataset(path)


def test_directory_does_not_take_a_registered_name():
    write_directory("mnist")
    assert load_dataset("mnist") is load_dataset(MNIST) is MNIST
    assert load_dataset("./mnist").name == "mnist-custom"


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.data())
def test_subset_of_sorted_labels_covers_the_classes_in_proportion(counts, draws):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    order = sources.interleave_classes(labels)
    assert sorted(order.tolist()) == list(range(len(labels)))
    sample_count = draws.draw(st.integers(len(counts), len(labels)))
    subset_counts, sizes = labels[order[:sample_count]].bincount(minlength=len(counts)), torch.tensor(counts)
    assert subset_counts.min() >= 1
    assert ((subset_counts - 1) / sizes).max() <= (subset_counts / sizes).min()


def test_unsorted_labels_keep_their_order():
    assert sources.interleave_classes(torch.tensor([1, 1, 0, 1])).tolist() == [0, 1, 2, 3]


def test_streamed_hash_equals_that_of_earlier_formats():
    split = MNIST.load_test_subset(7000)
    assert MNIST.hash_split(split) == hashing.hash_tensors(split._asdict())
