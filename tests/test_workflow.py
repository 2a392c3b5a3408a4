"""From a user's models and images to tables, charts and exports, through the command line."""

import csv
import re
import runpy
import shlex
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from torch import nn

import bench
from bench.targets.classifiers import robustbench
from bench.targets.datasets.mnist import MNIST

ROOT = Path(__file__).parents[1]
USER_HUB_CACHE = Path(huggingface_hub.constants.HF_HUB_CACHE).resolve()
BRIGHTNESS_LEVELS = {"dark": (20, 60, 100, 120), "light": (135, 155, 195, 235)}
MODEL_SOURCE = """
import torch


def load_single_logit():
    return lambda images: 20 * (images.mean((1, 2, 3)) - 0.5)


def load_dict_output():
    def classify(images):
        logit = 20 * (images.mean((1, 2, 3)) - 0.45)
        return {"logits": torch.stack([-logit, logit], 1)}

    return classify
"""


def read_readme_commands():
    """Return the arguments of the three commands under the README's heading "From models to a table"."""
    section = (ROOT / "README.md").read_text().partition("## From models to a table")[2].partition("\n## ")[0]
    return [shlex.split(line)[1:] for line in re.findall(r"^    (.+)$", section.replace("\\\n", ""), re.M)]


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def test_readme_commands_evaluate_an_imagenet_model(command, monkeypatch):
    if not isinstance(try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors", USER_HUB_CACHE), str):
        pytest.skip("needs the models that `python tests/fetch_models.py` downloads")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(USER_HUB_CACHE))
    Path("docs").symlink_to(ROOT / "docs")
    (script,), run_arguments, leaderboard_arguments = read_readme_commands()
    runpy.run_path(script)
    assert len(list(Path("images").glob("n*/*.png"))) == 20
    for path in sorted(Path("images").glob("*/*.png")):  # Two images and only the ResNet-18, for speed.
        if not path.stem.endswith(("_243", "_990")):
            shutil.rmtree(path.parent, ignore_errors=True)
    index = run_arguments.index("hf:microsoft/resnet-50")
    del run_arguments[index - 1 : index + 3]

    outcome = command("", *run_arguments, "--format", "csv")
    assert outcome.status == 3, outcome.err
    actual = [(row["target"], float(row["clean_accuracy"]), float(row["robust_accuracy"])) for row in outcome.rows]
    assert actual == [("Baseline", 100, 0)]
    assert "Please install" not in outcome.err
    run_id = outcome.rows[0]["run_id"]
    assert Path("results/runs", run_id, "record.json").stat().st_size < 50_000

    latex = command("", *leaderboard_arguments).out
    assert ("Baseline & " in latex, run_id in latex) == (True, False)
    assert "of the 2 adversarial images" in command("export --output examples.pt", run_id).err
    examples = torch.load("examples.pt")
    assert (examples["images"].shape, examples["labels"].tolist()) == ((2, 3, 224, 224), [243, 990])


@pytest.fixture
def two_class_rows(command):
    """The rows of two models on gray images, whose robust accuracies at eps 0.1 are 75% and 62.5%."""
    Path("model.py").write_text(MODEL_SOURCE)
    for name, levels in BRIGHTNESS_LEVELS.items():
        for level in levels:
            write_image(Path(f"levels/{name}/{level:03}.PNG"), np.full((6, 8, 3), level))
    outcome = command(
        "run --attack pgd:steps=5 --dataset levels --eps 0.02,0.1 --format csv --charts curves.png --fail-under 70 "
        "--target model.py:load_single_logit --name Single --target model.py:load_dict_output --name Dict"
    )
    assert (outcome.status, Path("curves.png").is_file()) == (3, True), outcome.err
    return {(row["target"], float(row["eps"])): row for row in outcome.rows}


def test_two_class_accuracies_are_exact(two_class_rows):
    levels = np.array([*BRIGHTNESS_LEVELS["dark"], *BRIGHTNESS_LEVELS["light"]]) / 255
    for (name, eps), row in two_class_rows.items():
        margins = np.repeat([-1, 1], 4) * (levels - {"Single": 0.5, "Dict": 0.45}[name])
        actual = float(row["clean_accuracy"]), float(row["robust_accuracy"])
        assert actual == (100 * np.mean(margins > 0), 100 * np.mean(margins > eps))
    assert len(bench.leaderboard(by="model", where={"eps": 0.1})) == 2


def test_each_export_has_the_images_without_their_source(two_class_rows, command):
    row = two_class_rows["Single", 0.1]
    expected = bench.load_examples(row["run_id"])
    shutil.move("levels", "moved")
    for output in ("a.npz", "a.pt", "a.npy", "png"):
        outcome = command("export", row["run_id"], "--output", output)
        assert (outcome.status, "0 of the 2 adversarial images" in outcome.err) == (0, True), outcome.err
    torch.testing.assert_close(torch.load("a.pt"), expected, rtol=0, atol=0)
    with np.load("a.npz") as arrays:
        torch.testing.assert_close({name: torch.from_numpy(arrays[name]) for name in arrays}, expected, rtol=0, atol=0)
    with Path("png/examples.csv").open() as file:
        index_rows = list(csv.DictReader(file))
    assert [int(index_row["label"]) for index_row in index_rows] == [0] * 4 + [1] * 4
    pixels = np.stack([Image.open(Path("png", index_row["file"])) for index_row in index_rows])
    assert np.abs(pixels - 255 * expected["images"].permute(0, 2, 3, 1).numpy()).max() < 1
    scored = bench.score("a.npy", "moved", "model.py:load_single_logit", eps=0.1, batch_size=3)
    assert scored.robust_accuracy.tolist() == [float(row["robust_accuracy"])]


def test_robustbench_model_matches_a_directory_of_its_classes_by_name(monkeypatch):
    def build_network():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10, bias=False))

    architecture = robustbench.ENTRIES["Standard"]["Linf"]._replace(build=build_network)
    monkeypatch.setitem(robustbench.ENTRIES, "Standard", {"Linf": architecture})
    Path("models/cifar10/Linf").mkdir(parents=True)
    torch.save({"2.weight": 5 * torch.eye(10)[:, [3, 5, 9]]}, "models/cifar10/Linf/Standard.pt")
    for name, color in {"cat": (255, 0, 0), "dog": (0, 255, 0), "truck": (0, 0, 255)}.items():
        write_image(Path(f"pets/{name}/0.png"), np.full((32, 32, 3), color))
    row = bench.run("fgsm", "pets", "robustbench:Standard").iloc[0]
    assert (row.clean_accuracy, bench.load_examples(row.run_id)["labels"].tolist()) == (100, [3, 5, 9])


def test_bundled_target_is_rejected_on_permuted_classes():
    images, labels = MNIST.load("test").take(slice(30))
    with pytest.raises(bench.UsageError, match="classes in the dataset's order"):
        bench.run("fgsm", (images, (labels + 1) % 10), "mnist/standard")


def test_lazily_imported_module_is_hashed_but_not_run():
    Path("model.py").write_text(f"{MODEL_SOURCE}\n\ndef train():\n    from scripts.training import main\n")
    script_path, digests = Path("scripts/training.py"), set()
    script_path.parent.mkdir()
    for value in (1, 2):
        script_path.write_text(f"open('was_run', 'w').close()\nmain = {value}\n")
        dataset = torch.tensor([0.1, 0.9]).view(2, 1, 1, 1).expand(2, 1, 4, 4), torch.tensor([0, 1])
        digests.add(bench.run("fgsm", dataset, "model.py:load_single_logit").target_hash[0])
    assert (len(digests), Path("was_run").exists()) == (2, False)


def test_gray_images_stored_as_rgb_have_the_default_eps_of_gray_images():
    images, labels = MNIST.load("test").take(slice(10))
    gray, rgb = (bench.run("fgsm", (x, labels), "mnist/standard") for x in (images, images.expand(-1, 3, -1, -1)))
    columns = ["eps", "robust_accuracy", "data_hash"]
    assert (rgb.eps[0], rgb[columns].to_dict()) == (0.3, gray[columns].to_dict())
