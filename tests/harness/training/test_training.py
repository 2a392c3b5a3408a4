import re
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bench import Context, diversity
from bench.plugins import registry
from bench.targets.judges import distillation, networks
from bench.training import load_trained
from bench.utils import weights
from bench.utils.progress import build_progress

CALIBRATION_SUFFIXES = ("/panel", "/dinov2")
CHECKPOINT_EVERY_STEP_SCRIPT = "import bench.core.recipe; bench.core.recipe.CHECKPOINT_INTERVAL_SECONDS = 0"
SMALL_LAYERS = "layers=8k4s2 16k4s2 d32"


@pytest.mark.parametrize("recipe", [f"mnist/standard:epochs=0.1,{SMALL_LAYERS}", "mnist/gan:steps=20,batch_size=8"])
def test_killed_training_resumes_to_the_same_weights(command, start_command, full_data, recipe):
    process = start_command("train", recipe, "--out", "killed", setup_code=CHECKPOINT_EVERY_STEP_SCRIPT)
    while not list(Path().glob("killed/*.checkpoint")):
        assert process.is_alive()
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not list(Path().glob("killed/*.safetensors"))
    resumed, uninterrupted = (
        command("train", recipe, "--out", "killed"),
        command("train", recipe, "--out", "uninterrupted"),
    )
    assert "Resuming from step" in resumed.err
    assert Path(resumed.out.strip()).read_bytes() == Path(uninterrupted.out.strip()).read_bytes()


def test_model_card_describes_the_saved_weights(command, full_data):
    path = Path(command("train", f"mnist/standard:epochs=0.2,seed=9,{SMALL_LAYERS}").out.strip())
    images, labels = registry.load_plugin("datasets", "mnist").load("test").take(slice(None))
    accuracy = (load_trained(path)(images).argmax(1) == labels).float().mean().item() * 100
    assert weights.read_card(path)["figures"]["test_accuracy"] == pytest.approx(accuracy, abs=0.011)
    assert accuracy > 90
    assert weights.read_card(path)["settings"]["seed"] == 9
    assert {tensor.dtype for tensor in weights.read_tensors(path).values()} == {torch.float16}


@pytest.mark.parametrize(
    "name", [name for name in registry.list_entry_points("recipes") if not name.endswith(CALIBRATION_SUFFIXES)]
)
def test_every_recipe_updates_its_parameters(full_data, hub_models, name, tmp_path, monkeypatch):
    recipe = registry.load_plugin("recipes", name)
    recipe = replace(recipe, **({"epochs": 0.0005} if hasattr(recipe, "epochs") else {"steps": 2}), batch_size=8)
    if hasattr(recipe, "drawn"):
        monkeypatch.setattr(distillation, "CHUNK_SIZE", 50)
        recipe = replace(
            recipe,
            epochs=0.005,
            real=50,
            batch_size=64,
            lessons=8,
            drawn="20 adaptive-gan:retouch=24,steps=2,batch_size=8",
        )
    dataset = registry.load_plugin("datasets", name.partition("/")[0])
    network = recipe.build(dataset)
    initial_parameters = [weight.clone() for weight in network.parameters()]
    device = torch.device("cpu")
    recipe.train(
        network, Context(dataset=dataset, device=device, seed=0, progress=build_progress(), checkpoint=tmp_path / "c")
    )
    for initial, (parameter_name, trained) in zip(initial_parameters, network.named_parameters(), strict=True):
        assert trained.isfinite().all()
        # Real and fake images cancel in the first gradients of the biases that a hinge loss reads.
        is_score_bias = re.search(r"\.(patches|scores)\.\d+\.bias$", parameter_name)
        assert is_score_bias or not torch.equal(initial, trained), parameter_name


@pytest.mark.parametrize(("name", "settings"), [("panel", {}), ("dinov2", {"images": 50})])
def test_calibrated_threshold_accepts_the_configured_fraction(
    full_data, hub_models, monkeypatch, tmp_path, name, settings
):
    monkeypatch.setattr(diversity, "SAMPLE_COUNT", 10)
    full_dataset = registry.load_plugin("datasets", "cifar10")
    dataset = replace(full_dataset, load=lambda split: full_dataset.load(split).first(50))
    recipe = replace(registry.load_plugin("recipes", name, "cifar10"), passes=0.5, **settings)
    context = Context(
        dataset=dataset, device=torch.device("cpu"), seed=0, progress=build_progress(), checkpoint=tmp_path
    )
    calibration = recipe.build(dataset)
    recipe.train(calibration, context)
    judge = networks.LinearProbeJudge(calibration) if settings else networks.build_panel("cifar10", calibration)
    images, labels = dataset.load("test").take(slice(None))
    assert 25 <= (judge(images) == labels).sum() <= 26


@pytest.mark.parametrize(
    ("recipe", "expected_message"),
    [
        ("standard:layers=conv", "unknown layer 'conv'"),
        ("standard:layers=8 pool pool pool pool pool 8", "layers must keep at least 1 pixel of a 28-pixel side"),
        ("standard:layers=8", "at least two layers with weights, got '8'"),
        ("gan:generator=wide", "two or more widths"),
        ("gan:generator=8 8x 8x", "cannot reach 28 pixels"),
        ("gan:discriminator=8x 8x 8x 8x 8x", "reduces the image to 0 pixels"),
    ],
)
def test_train_rejects_invalid_layers(command, recipe, expected_message):
    outcome = command("train", f"mnist/{recipe}")
    assert outcome.status == 2
    assert expected_message in outcome.err
