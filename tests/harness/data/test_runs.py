"""Runs on a user's dataset: their results, their stored form, and the commands that read them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bench
from bench.core.lazy_images import LazyImages
from bench.evaluation.job import get_default_shard_size
from bench.targets.datasets.mnist import MNIST

MODEL_SOURCE = """
import torch
from torch import nn


class NearestColor(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        colors = torch.rand(class_count, 3, generator=torch.Generator().manual_seed(0))
        colors *= 0.2 if class_count == 1000 else 1
        colors[[0, 217, 701] if class_count == 1000 else [3, 1, 4]] = torch.eye(3)
        self.register_buffer("colors", colors)

    def forward(self, images):
        return -100 * (images.mean((2, 3))[:, None] - self.colors).square().sum(2)


def load(class_count: int = 5, has_names: bool = True):
    model = NearestColor(class_count)
    if has_names and class_count == 5:
        model.class_names = (("gray",), ("green",), ("pink",), ("red",), ("blue",))
    return model
"""
COLOR_RUN = "run --attack pgd:steps=5 --dataset colors --eps 0.45 --format csv"


def write_colors(names=("red", "green", "blue")):
    Path("model.py").write_text(MODEL_SOURCE)
    for channel, name in enumerate(names):
        Path("colors", name).mkdir(parents=True)
        for index in range(4):
            image = np.zeros((8, 8, 3), np.uint8)
            image[..., channel] = 255 - index
            Image.fromarray(image).save(f"colors/{name}/{index}.png")


def read_run(run_id):
    with np.load(f"results/runs/{run_id}/examples.npz") as arrays:
        return json.loads(Path(f"results/runs/{run_id}/record.json").read_text()), dict(arrays)


@pytest.fixture
def digits():
    return MNIST.load("test").first(40)


def test_tensors_give_the_result_of_the_registered_dataset(run, stored, digits):
    expected = run("pgd:steps=3", eps=0.1)
    as_color = digits.pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1) / 255
    actual = run("pgd:steps=3", (as_color, digits.labels), "mnist/standard", samples=None, eps=0.1)
    assert (actual.samples, actual.data_hash) == (40, expected.data_hash)
    assert np.array_equal(stored(actual)["images"], stored(expected)["images"])
    assert bench.verify(actual.run_id).success_rate[0] == expected.success_rate


def test_color_images_are_rejected_for_a_grayscale_model(run):
    with pytest.raises(bench.UsageError, match="in color, but the model takes one channel"):
        run("fgsm", (torch.rand(4, 3, 28, 28), torch.arange(4)), "mnist/standard", samples=None)


def test_subset_is_mapped_by_name_and_outlives_its_source(command):
    write_colors()
    outcome = command(f"{COLOR_RUN} --target model.py:load --samples 6")
    (row,) = outcome.rows
    _, arrays = read_run(row["run_id"])
    assert arrays["labels"].tolist() == arrays["clean_predictions"].tolist() == [4, 4, 1, 1, 3, 3]
    is_outside_subset = np.isin(arrays["predictions"], [0, 2])
    assert is_outside_subset.any()
    assert arrays["success"][is_outside_subset].all()

    assert command(f"export {row['run_id']}").status == 0
    assert command("score attack.npy --dataset colors --target model.py:load --eps 0.45 --csv s.csv").status == 0
    (scored,) = command("leaderboard --format csv --where backend=file").rows
    assert [scored[name] for name in ("success_rate", "data_hash")] == [row["success_rate"], row["data_hash"]]

    shutil.rmtree("colors")
    assert "confirms 6 of the 6" in command(f"verify {row['run_id']} --target model.py:load").err
    assert command(f"show {row['run_id']}").status == 0
    shutil.rmtree("results/datasets")
    outcome = command(f"verify {row['run_id']} --target model.py:load")
    assert (outcome.status, "cannot read the clean images" in outcome.err) == (1, True)


def test_unnamed_outputs_need_a_class_map(command):
    write_colors()
    line = f"{COLOR_RUN} --target model.py:load:has_names=false"
    outcome = command(line)
    assert (outcome.status, "--class-map" in outcome.err) == (2, True)
    Path("map.csv").write_text("class,output\nred,3\ngreen,1\nblue,4\n")
    (row,) = command(f"{line} --class-map map.csv --target-class red").rows
    _, arrays = read_run(row["run_id"])
    assert (arrays["labels"].tolist(), set(arrays["targets"])) == ([4] * 4 + [1] * 4, {3})
    assert "confirms 8 of the 8" in command(f"verify {row['run_id']} --target model.py:load:has_names=false").err


def test_record_of_a_thousand_classes_is_small(command):
    write_colors(["n01440764", "n02102040", "n03888257"])
    (row,) = command(f"{COLOR_RUN} --target model.py:load:class_count=1000 --targeted").rows
    record, arrays = read_run(row["run_id"])
    assert set(arrays["labels"]) == set(arrays["targets"]) == {0, 217, 701}
    assert (arrays["labels"] != arrays["targets"]).all()
    assert record["custom_dataset"]["classes"][:2] == ["n01440764", "goldfish"]
    assert Path(f"results/runs/{row['run_id']}/record.json").stat().st_size < 30_000
    assert command(f"show {row['run_id']} --pairs").status == 0


def test_changed_image_is_a_new_run(command):
    write_colors()
    (before,) = command(f"{COLOR_RUN} --target model.py:load").rows
    shutil.copy("colors/red/0.png", "colors/red/1.png")
    (after,) = command(f"{COLOR_RUN} --target model.py:load").rows
    assert before["run_id"] != after["run_id"]
    assert before["data_hash"] != after["data_hash"]


def test_batch_size_is_part_of_the_run_id(run):
    sizes = []

    class Identity(bench.Attack):
        def run(self, model, batch):
            sizes.append(len(batch))
            return batch.images

    run(Identity(), samples=10, batch_size=4)
    assert sizes == [4, 4, 2]
    default, equal, smaller = (run("noise", samples=10, batch_size=size).run_id for size in (None, 250, 4))
    assert default == equal != smaller
    with pytest.raises(bench.UsageError, match="batch-size must be >= 1"):
        run("noise", batch_size=0)


def test_default_batch_size_shrinks_for_large_images():
    sizes = [get_default_shard_size(replace(MNIST, shape=(3, side, side))) for side in (32, 224, 4096)]
    assert sizes == [250, 32, 1]


def test_run_never_reads_more_than_a_batch(run, monkeypatch):
    class Brightness(nn.Module):
        def forward(self, images):
            return -100 * (images[:, 0, 0, :1] - torch.tensor([0.0, 0.5, 1.0])).square()

    read_counts, read_images = [], LazyImages.__getitem__

    def count_read(self, rows):
        read_counts.append(len(self.select(rows)))
        return read_images(self, rows)

    monkeypatch.setattr(LazyImages, "__getitem__", count_read)
    monkeypatch.setattr("bench.models.loading._validate_model", lambda *arguments: None)
    labels = torch.arange(70) % 3
    images = (127 * labels).byte().view(-1, 1, 1, 1).expand(-1, 3, 224, 224)
    row = run("fgsm", (images, labels), Brightness(), samples=None, eps=0.1)
    assert (row.samples, row.clean_error, max(read_counts)) == (70, 0, 32)


def test_training_split_is_needed_only_to_train(run, digits):
    options = {"dataset": tuple(digits), "target": "mnist/standard", "samples": 2}
    assert run("hopskipjump:queries=60", **options).median_distance > 0
    with pytest.raises(bench.BenchError, match="has none: add a train/ directory"):
        run("advgan", **options)


def test_workers_get_the_images_of_their_shards(run, stored, digits):
    pytest.importorskip("distributed")
    options = {"dataset": tuple(digits), "target": "mnist/standard", "batch_size": 8}
    local, remote = run("fgsm", **options), run("fgsm", workers=1, out="remote", **options)
    assert local.run_id == remote.run_id
    assert np.array_equal(stored(local)["images"], stored(remote, "remote")["images"])
