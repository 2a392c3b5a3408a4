"""User-supplied models: each gives the correct result, or is rejected with the cause."""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import bench
from bench.models.validation import detect_masking
from bench.targets.classifiers.bundled import cifar10_standard, mnist_robust, mnist_standard
from bench.targets.classifiers.trades import mnist_trades
from bench.targets.datasets.mnist import MNIST

RESNET = (Path(__file__).parents[2] / "fixtures/resnet20.py").read_text()


class Wrapped(nn.Module):
    def __init__(self, preprocess=lambda x: x, postprocess=lambda x: x, inner=None):
        super().__init__()
        self.preprocess, self.postprocess, self.inner = preprocess, postprocess, inner or mnist_standard()

    def forward(self, images):
        return self.postprocess(self.inner(self.preprocess(images)))


def has_warning(row):
    return isinstance(row.warning, str)


class MarkerFilePickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_third_party_checkpoint_runs_and_missing_normalization_is_reported(command, run, shared, full_data):
    Path("custom.py").write_text(RESNET)
    target = f"custom.py:load:path={shared / 'checkpoints/cifar10_resnet20-12fca82f.th'}"
    row = run("pgd:steps=3", "cifar10", target, samples=200)
    assert (row.clean_error < 12, row.success_rate > 95, has_warning(row)) == (True, True, False)
    outcome = command("run --attack fgsm --dataset cifar10 --target", f"{target},normalise=false")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert "given (images - [0.4914, 0.4822, 0.4465])" in outcome.err


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: nn.Linear(784, 10), r"takes images.flatten\(1\)"),
        (cifar10_standard, r"fails on images of shape \(1, 28, 28\)"),
        (lambda: Wrapped(postprocess=lambda logits: logits[:, :9]), r"shape \(4, 10\), but returned \(4, 9\)"),
        (lambda: Wrapped(postprocess=lambda logits: logits.tolist()), "but returned list"),
        (lambda: Wrapped(postprocess=lambda logits: logits.roll(1, 1)), "near chance"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), "near chance"),
        (lambda: Wrapped(lambda images: images / 255), r"given 255 \* images"),
        (lambda: Wrapped(lambda images: nn.functional.dropout(images, 0.1)), "random outputs"),
        (
            lambda: Wrapped(postprocess=nn.BatchNorm1d(10, track_running_stats=False)),
            "depends on the others in its batch",
        ),
    ],
)
def test_invalid_model_is_rejected_with_cause(run, model, cause):
    with pytest.raises(bench.UsageError, match=cause):
        run("fgsm", target=model())
    assert not Path("results").exists()


@pytest.mark.parametrize("attack", ["bim:steps=5", "bim:steps=5,loss=cw", "cw:steps=20,searches=3"])
def test_equivalent_output_layer_does_not_change_result(run, no_judge, attack):
    options = {"samples": 30} | ({} if attack.startswith("cw") else {"eps": 0.1})
    plain = run(attack, **options)
    for head in (nn.Softmax(1), nn.LogSoftmax(1), nn.Dropout(0.9), lambda logits: logits - 100):
        changed = run(attack, target=Wrapped(postprocess=head).train(), **options)
        assert changed.success_rate == pytest.approx(plain.success_rate, abs=3.4), head
        assert not has_warning(changed), head


@pytest.mark.parametrize(
    ("defense", "cause"),
    [
        (lambda images: torch.from_numpy(images.numpy()), "gradient is zero on 100%"),
        (
            lambda images: images + 1e-3 * torch.sin(1e5 * (images + torch.arange(784).view(28, 28))),
            "random steps beat",
        ),
    ],
)
def test_gradient_masking_produces_warning(run, command, defense, cause):
    row = run("pgd:steps=3", target=Wrapped(defense))
    assert cause in row.warning
    assert "use square" in row.warning
    assert "pgd:steps=3 !" in command("leaderboard").out
    assert command("leaderboard --format csv").rows[0]["warning"] == row.warning


def test_suggested_attack_succeeds_on_quantizing_model(run):
    model = Wrapped(lambda images: torch.from_numpy((images.numpy() * 8).round() / 8))
    masked, suggested = (run(attack, target=model, samples=10) for attack in ("bim", "square:queries=500"))
    assert (masked.success_rate, has_warning(suggested)) == (0, False)
    assert suggested.success_rate >= 50


def test_saturated_cross_entropy_is_repaired(run):
    model = Wrapped(postprocess=lambda logits: 1000 * logits)
    cross_entropy_row, margin_row = (run(f"bim:loss={loss}", target=model) for loss in ("ce", "cw"))
    assert (cross_entropy_row.success_rate, cross_entropy_row.repairs) == (100, "monotone-head")
    assert (margin_row.success_rate, has_warning(margin_row)) == (100, False)


def test_unrepaired_saturation_affects_only_cross_entropy():
    batch = bench.Batch(*MNIST.load("test").take(slice(40)), eps=0.3)
    masking = detect_masking(Wrapped(postprocess=lambda logits: 1000 * logits), batch)
    assert (masking.alternative, masking.affects_only_cross_entropy) == ("pgd:loss=cw", True)


def test_reused_run_gains_missing_warning(run, no_normalization_check):
    model = Wrapped(lambda images: torch.from_numpy(images.numpy().round()))
    path = Path(f"results/runs/{run('fgsm', target=model).run_id}/record.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"warning": None}))
    assert has_warning(run("fgsm", target=model))


def test_robust_models_produce_no_warning(run, trades):
    assert not any(has_warning(run("fgsm", target=model())) for model in (mnist_robust, mnist_trades))


def export_model(model, size, batch_dimension=None, path="model.pt2"):
    shapes = None if batch_dimension is None else ({0: batch_dimension},)
    torch.export.save(torch.export.export(model, (torch.rand(size, 1, 28, 28),), dynamic_shapes=shapes), path)
    return path


@pytest.mark.parametrize(("size", "limits"), [(1, None), (16, None), (4, {}), (4, {"min": 3, "max": 9})])
def test_exported_model_matches_original(run, command, stored, no_normalization_check, size, limits):
    path = export_model(mnist_standard(), size, None if limits is None else torch.export.Dim("batch", **limits))
    exported, original = (run("bim:steps=3", target=target, samples=37, eps=0.1) for target in (path, "standard"))
    assert (exported.target, has_warning(exported)) == ("model.pt2", False)
    assert (stored(exported)["predictions"] == stored(original)["predictions"]).all()
    assert "confirms 37 of the 37" in command("verify", exported.run_id, "--target", path).err


def test_model_exported_in_train_mode_is_rejected(run):
    with pytest.raises(bench.UsageError, match="train mode"):
        run("fgsm", target=export_model(nn.Sequential(mnist_standard(), nn.BatchNorm1d(10)).train(), 4))


def test_pickle_in_exported_file_is_not_executed(command):
    torch.save(MarkerFilePickle(), "marker.pt")
    with zipfile.ZipFile(export_model(mnist_standard(), 2)) as clean, zipfile.ZipFile("edited.pt2", "w") as edited:
        for name in clean.namelist():
            edited.writestr(name, Path("marker.pt").read_bytes() if "inputs" in name else clean.read(name))
    assert "contains pickled or compiled code" in command("run --attack fgsm --dataset mnist --target edited.pt2").err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("invalid.pt2", "not a file from torch.export.save"),
        ("none.pt2", "there is no file"),
        ("m.pth", "bench.load_into"),
    ],
)
def test_invalid_model_file_is_rejected(command, name, cause):
    Path("invalid.pt2").write_text("<html>")
    outcome = command("run --attack fgsm --dataset mnist --target", name)
    assert (outcome.status, cause in outcome.err) == (2, True)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model", "safetensors"])
def test_load_into_accepts_wrapped_state_dicts(prefix, wrapper):
    saved, empty = (nn.ModuleDict({"inner": nn.ModuleDict({"module": nn.Linear(2, 2)})}) for _ in range(2))
    state = {prefix + name: tensor for name, tensor in saved.state_dict().items()}
    path = "w.safetensors" if wrapper == "safetensors" else "w.pth"
    if wrapper == "safetensors":
        safetensors.torch.save_file(state, path)
    else:
        torch.save({wrapper: state, "epoch": 3} if wrapper else state, path)
    torch.testing.assert_close(bench.load_into(empty, path).state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"weight": torch.ones(2, 2)}, "Missing key"),
        (MarkerFilePickle(), "pickled objects"),
        (b"<html>", "not a checkpoint"),
    ],
)
def test_load_into_rejects_invalid_weights_without_executing_code(content, cause):
    if isinstance(content, bytes):
        Path("w.pth").write_bytes(content)
    else:
        torch.save(content, "w.pth")
    with pytest.raises(bench.UsageError, match=cause):
        bench.load_into(nn.Linear(2, 2), "w.pth")
    assert not Path("ran").exists()


def test_each_model_imports_its_current_sibling_module(run, no_normalization_check):
    def measure_clean_error(directory, last_reversed_class):
        Path(directory).mkdir(exist_ok=True)
        class_order = [*range(last_reversed_class, -1, -1), *range(last_reversed_class + 1, 10)]
        Path(directory, "layers.py").write_text(f"def head(logits): return logits[:, {class_order}]")
        Path(directory, "net.py").write_text(
            "from layers import head\nfrom bench.targets.classifiers.bundled import mnist_standard\n"
            "def load():\n net = mnist_standard()\n net.register_forward_hook(lambda m, i, o: head(o))\n return net"
        )
        return run("fgsm", target=f"{directory}/net.py:load").clean_error

    errors = [measure_clean_error(*case) for case in [("a", 0), ("a", 1), ("b", 3), ("a", 5)]]
    assert errors[0] < errors[1] < errors[2] < errors[3]
