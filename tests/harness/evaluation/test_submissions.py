"""Export and import of `attack.npy`."""

from pathlib import Path

import numpy as np
import pytest

import bench
from bench.plugins import registry

ENCODERS = {
    "challenge": lambda images: images.transpose(0, 2, 3, 1) * 255,
    "NCHW": lambda images: images,
    "flat NCHW": lambda images: images.reshape(len(images), -1).astype(np.float64),
    "flat NHWC": lambda images: images.transpose(0, 2, 3, 1).reshape(len(images), -1) * 255,
    "uint8": lambda images: (images.transpose(0, 2, 3, 1) * 255).round().astype(np.uint8),
    "big-endian, Fortran order": lambda images: np.asfortranarray(images.astype(">f4")),
    "squeezed": np.squeeze,
}


def load_clean_images(dataset, count):
    return registry.load_plugin("datasets", dataset).load("test").take(slice(count))[0].numpy()


@pytest.mark.parametrize(("dataset", "shape", "max_value"), [("mnist", (784,), 1), ("cifar10", (32, 32, 3), 255)])
def test_export_has_challenge_format_and_same_score(run, command, full_data, dataset, shape, max_value):
    row = run("fgsm", dataset, "robust", samples=300)
    assert command("export", row.run_id).out == "attack.npy\n"
    array, originals = (
        np.load("attack.npy"),
        load_clean_images(dataset, 300).transpose(0, 2, 3, 1).reshape(-1, *shape) * max_value,
    )
    assert (array.shape, array.dtype, array.min(), array.max()) == ((300, *shape), np.float32, 0, max_value)
    assert np.abs(array - originals).max() <= row.eps * max_value + 1e-4
    assert command("score attack.npy --dataset", dataset).status == 0
    (scored,) = [entry for entry in command("leaderboard --format csv").rows if entry["backend"] == "file"]
    assert (scored["label"], scored["violations"], scored["forward_passes"]) == ("attack.npy", "0", "")
    assert float(scored["success_rate"]) == row.success_rate


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_all_supported_encodings_give_same_result(run, stored, full_data, dataset):
    row = run("fgsm", dataset, samples=50, eps="16/255")
    for name, encode in ENCODERS.items():
        np.save("attack.npy", encode(stored(row)["images"]))
        scored = bench.score("attack.npy", dataset, "standard", eps="16/255").iloc[0]
        assert (scored.success_rate, scored.violations) == (row.success_rate, 0), name


def test_image_beyond_challenge_tolerance_is_violation():
    images = load_clean_images("mnist", 10)
    images[:3, 0, 0, 0] = [0.30009, 0.3002, np.nan]
    np.save("attack.npy", images)
    first = bench.score("attack.npy", "mnist").iloc[0]
    np.save("attack.npy", load_clean_images("mnist", 10))
    second = bench.score("attack.npy", "mnist").iloc[0]
    assert (first.violations, second.violations, first.run_id == second.run_id) == (2, 0, False)


def test_minimum_distance_failures_are_exported_as_clean_images(run, command):
    row = run("cw:steps=10,searches=2", samples=20, eps=1.8)
    command("export", row.run_id)
    scored = bench.score("attack.npy", "mnist", "standard", norm="l2", eps=1.8).iloc[0]
    assert 0 < row.success_rate < 100
    assert (scored.success_rate, scored.violations) == (row.success_rate, 0)


@pytest.mark.parametrize(
    ("write_file", "cause"),
    [
        (lambda file: np.save(file, np.array([{}], object)), "pickled objects"),
        (lambda file: np.savez(file, load_clean_images("mnist", 9)), "another file format"),
        (lambda file: None, "another file format"),
        (lambda file: (np.save(file, load_clean_images("mnist", 9)), file.truncate(999)), "is truncated"),
        (
            lambda file: np.save(file, np.zeros((9, 32, 32, 3))),
            "has shape (9, 32, 32, 3), but mnist images are (N, 784)",
        ),
        (lambda file: np.save(file, np.zeros((10_001, 784), np.uint8)), "has 10,001 images"),
        (lambda file: np.save(file, np.zeros((9, 784), complex)), "expected floats or integers"),
        (lambda file: np.save(file, load_clean_images("mnist", 10)[::-1]), "Check their order"),
        (lambda file: np.save(file, load_clean_images("mnist", 9) * 2 - 1), "is not within linf 0.3"),
    ],
)
def test_invalid_file_is_rejected_with_cause(command, write_file, cause):
    with Path("attack.npy").open("wb") as file:
        write_file(file)
    outcome = command("score attack.npy --dataset mnist")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err


def test_ambiguous_file_is_rejected(command):
    np.save("attack.npy", load_clean_images("mnist", 9))
    assert "ambiguous at this eps" in command("score attack.npy --dataset mnist --norm l2 --eps 20").err


def test_generated_images_cannot_be_exported(run, command):
    outcome = command("export", run("adaptive-gan:steps=0").run_id)
    assert (outcome.status, "belong to no test image" in outcome.err) == (2, True)


def test_cifar10_tolerance_is_on_the_0_to_255_scale(full_data):
    images = (load_clean_images("cifar10", 10).transpose(0, 2, 3, 1) * 255).round()
    images[:4, 0, 0, 0] += np.where(images[:4, 0, 0, 0] < 128, 1, -1) * [8, 8.00005, 8.0002, 8.02]
    np.save("attack.npy", images)
    assert bench.score("attack.npy", "cifar10", "standard").violations[0] == 2


def test_export_replaces_different_file_only_with_force(run, command):
    first_id, second_id = (run("noise", samples=5, seed=seed).run_id for seed in range(2))
    assert [command("export", first_id).status for _ in range(2)] == [0, 0]
    content = Path("attack.npy").read_bytes()
    outcome = command("export", second_id)
    assert (outcome.status, "--force" in outcome.err, Path("attack.npy").read_bytes()) == (2, True, content)
    assert command("export --force", second_id).status == 0
    assert Path("attack.npy").read_bytes() != content
