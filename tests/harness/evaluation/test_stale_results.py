"""A change in a user's code or files never yields the old result, even if no digest reveals it."""

import os
import py_compile
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch import nn

import bench
from bench.core import recipe
from bench.core.config import EvaluationConfig
from bench.evaluation import job, planning, provenance, shards
from bench.plugins import file_loader, registry
from bench.targets.classifiers.bundled import mnist_standard
from bench.targets.datasets import mnist
from bench.training import trainer
from bench.utils import weights

STATE = {}
"""Read by the plugins below. No digest includes it."""
ADVGAN = "advgan:steps=2,batch_size=8,width=2"
MODEL_SOURCE = """
import os, torch
from bench.targets.classifiers.bundled import mnist_standard

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mnist_standard()

    def forward(self, images):
        images = images.clone()
        if images.requires_grad and os.environ.get("NEGATE_GRADIENT"):
            images.register_hook(torch.neg)  # No gradient repair undoes a hook.
        return self.inner(images)

def load():
    return Model()
"""


class ThresholdJudge(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.threshold = mnist_standard(), STATE["threshold"]

    def forward(self, images):
        confidence, predictions = self.inner(images).softmax(1).max(1)
        is_rejected = (confidence < self.threshold) | (STATE.get("rejected_batch_size") == len(images))
        return predictions.masked_fill(is_rejected, -1)


@dataclass(frozen=True)
class LinearRecipe(bench.Recipe):
    seed: int = 0

    def build(self, dataset):
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))

    def train(self, network, context):
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for step, images, labels in context.batches(10, 8, network=network, optimizer=optimizer):
            STATE["steps"].append(step)
            if step == STATE.get("failing_step"):
                raise KeyboardInterrupt
            optimizer.zero_grad()
            scale = STATE.get("step_3_scale", 1) if step == 3 else STATE["scale"]
            (scale * nn.functional.cross_entropy(network(images), labels)).backward()
            optimizer.step()


@pytest.fixture(autouse=True)
def plugins(monkeypatch, no_judge, no_normalization_check):
    """Registers the judge and the recipe above, and makes runs fast: shards of 10 images and no default judge."""
    STATE.clear()
    STATE.update(scale=1.0, steps=[])
    small_split = mnist.MNIST.load("test").first(200)
    loaded = {
        "threshold": ThresholdJudge,
        "mnist/linear": LinearRecipe(),
        "mnist": replace(mnist.MNIST, load=lambda split: small_split),
    }
    loaded["mnist"].load.__module__ = mnist.__name__
    load_plugin = registry.load_plugin
    monkeypatch.setattr(
        registry, "load_plugin", lambda kind, name, *args: loaded.get(name) or load_plugin(kind, name, *args)
    )
    monkeypatch.setattr(job, "SHARD_SIZE", 10)
    Path("model.py").write_text(MODEL_SOURCE)
    return loaded


@pytest.fixture
def shard_calls(monkeypatch):
    """The index of each computed shard. The shard `STATE["failing_shard"]` raises."""
    indices, run_shard = [], shards.run_shard

    def record_call(job, index, state):
        if index == STATE.get("failing_shard"):
            raise RuntimeError("injected fault")
        indices.append(index)
        return run_shard(job, index, state)

    monkeypatch.setattr(shards, "run_shard", record_call)
    return indices


def interrupt_run(run, attack, shard_index, **options):
    STATE["failing_shard"] = shard_index
    with pytest.raises(bench.BenchError, match="injected fault"):
        run(attack, **options)
    del STATE["failing_shard"]


def brighten(batch, scale):
    return (batch.images + scale * batch.eps).clamp(0, 1)


class GlobalAttack(bench.Attack):
    def run(self, model, batch):
        is_affected = batch.positions >= STATE.get("first_position", 0)
        return brighten(batch, torch.where(is_affected, STATE["scale"], 1).view(-1, 1, 1, 1))


@dataclass(frozen=True)
class ModuleAttack(bench.Attack):
    network: nn.Module

    def run(self, model, batch):
        return brighten(batch, self.network.weight.item())


@dataclass(frozen=True)
class FileAttack(bench.Attack):
    path: str = "scale.pt"

    def run(self, model, batch):
        return brighten(batch, torch.load(self.path))


class ImportingAttack(bench.Attack):
    def run(self, model, batch):
        import scale_helper

        return brighten(batch, scale_helper.SCALE)


class LearningAttack(bench.Attack):
    def fit(self, model, context):
        total = nn.Embedding(1, 1, _weight=torch.zeros(1, 1)).requires_grad_(False)
        for step, _, _ in context.batches(10, 8, total=total):
            if step == STATE.get("failing_step"):
                raise RuntimeError("injected fault")
            total.weight += STATE["scale"] / 10
        return {"scale": total.weight * STATE.get("final_scale", 1)}

    def run(self, model, batch):
        return brighten(batch, batch.state["scale"])


def build_attack(case, scale):
    """Return an attack that adds `scale` times eps to each pixel, with `scale` stored where `case` says."""
    match case:
        case "global dict":
            STATE["scale"] = scale
            return GlobalAttack()
        case "fit":
            STATE["scale"] = scale
            return LearningAttack()
        case "end of fit":
            STATE["final_scale"] = scale
            return LearningAttack()
        case "module field":
            return ModuleAttack(nn.Embedding(1, 1, _weight=torch.tensor([[scale]])))
        case "weights file":
            torch.save(scale, "scale.pt")
            return FileAttack()
        case "helper":
            sys.modules["scale_helper"].SCALE = scale
            return ImportingAttack()
        case "notebook":
            namespace = {"__name__": "notebook", "bench": bench, "brighten": brighten}
            exec(
                f"class Cell(bench.Attack):\n scales = [{scale}]\n"
                " def run(self, model, batch): return brighten(batch, self.scales[0])",
                namespace,
            )
            return namespace["Cell"]
        case "file read on import":
            Path("scale").write_text(str(scale))
            Path("plugin.py").write_text(
                "import bench, pathlib\nSCALES = [float(pathlib.Path('scale').read_text())]\n"
                "class Plugin(bench.Attack):\n"
                " def run(self, model, batch): return (batch.images + SCALES[0] * batch.eps).clamp(0, 1)"
            )
            return "plugin.py:Plugin"


@pytest.mark.parametrize(
    "case",
    ["global dict", "fit", "end of fit", "module field", "weights file", "helper", "notebook", "file read on import"],
)
def test_changed_attack_gets_new_result_and_keeps_old_one(run, stored, monkeypatch, case):
    monkeypatch.setitem(sys.modules, "scale_helper", ModuleType("scale_helper"))
    rows = [run(build_attack(case, scale), samples=5) for scale in (1.0, 0.5, 1.0)]
    assert [stored(row)["distance"].max() for row in rows] == pytest.approx([0.3, 0.15, 0.3], abs=1e-5)
    assert rows[0].run_id == rows[2].run_id != rows[1].run_id


def test_change_that_affects_only_last_shard_is_detected(run, stored):
    run(GlobalAttack())
    STATE.update(scale=0.5, first_position=39)
    assert stored(run(GlobalAttack()))["distance"][-2:] == pytest.approx([0.3, 0.15], abs=1e-5)


def test_new_seeds_belong_to_latest_revision(run, caplog):
    old = run(GlobalAttack(), samples=5)
    STATE["scale"] = 0.5
    new, other_seed = run(GlobalAttack(), samples=5), run(GlobalAttack(), samples=5, seed=1)
    assert f"differs from the stored run {old.run_id}" in caplog.text
    assert old.attack_hash != new.attack_hash == other_seed.attack_hash


def test_seeds_of_changed_code_are_not_averaged(run):
    old = run(GlobalAttack(), samples=5)
    STATE["scale"] = 0.5
    assert run(GlobalAttack(), samples=5, seed=1).attack_hash != old.attack_hash


def test_seeds_of_nondeterministic_code_share_a_revision(run):
    class UnseededAttack(bench.Attack):
        def run(self, model, batch):
            STATE["scale"] /= 2
            return brighten(batch, STATE["scale"])

    assert len({run(UnseededAttack(), samples=5, seed=seed).attack_hash for seed in (0, 1)}) == 1


@pytest.mark.parametrize(
    ("attack", "target"), [("bim:steps=3", "model.py:load"), ("transfer:source=model.py:load,inner=fgsm", "standard")]
)
def test_model_with_changed_gradient_is_attacked_again(run, stored, shard_calls, monkeypatch, attack, target):
    monkeypatch.setenv("NEGATE_GRADIENT", "1")
    old = run(attack, target=target, samples=20)
    assert run(attack, target=target, samples=20).equals(old)
    assert shard_calls == [0, 1, 0]
    monkeypatch.delenv("NEGATE_GRADIENT")
    new, expected = (run(attack, target=target, samples=20, out=out) for out in ("results", "expected"))
    np.testing.assert_equal(stored(new), stored(expected, "expected"))
    assert not np.array_equal(stored(new)["images"], stored(old)["images"])


def test_model_that_changes_on_one_late_image_is_attacked_again(run):
    image = mnist.MNIST.load("test").take(slice(19, 20))[0]

    class Backdoor(nn.Sequential):
        def forward(self, images):
            is_trigger = (images == image).flatten(1).all(1, keepdim=True)
            return super().forward(images) * torch.where(is_trigger, STATE["scale"], 1)

    assert run("noise", target=Backdoor(mnist_standard()), samples=20).clean_error == 0
    STATE["scale"] = -1.0
    assert run("noise", target=Backdoor(mnist_standard()), samples=20).clean_error == 5


def test_cached_fit_is_reused_only_for_same_gradient(run, data, monkeypatch, caplog):
    run_ids = []
    for value in ("1", "", "1"):
        monkeypatch.setenv("NEGATE_GRADIENT", value)
        run_ids.append(run(ADVGAN, target="model.py:load", samples=5).run_id)
    assert run_ids[0] == run_ids[2] != run_ids[1]
    assert caplog.text.count("fitting to") == len(list(data.glob("fits/*.safetensors"))) == 2


def test_fit_without_fingerprint_is_reused_and_gains_one(run, data, caplog):
    first = run(ADVGAN, target="model.py:load", samples=5)
    (path,) = data.glob("fits/*.fingerprint")
    path.unlink()
    assert run(ADVGAN, target="model.py:load", samples=5).run_id == first.run_id
    assert ("has no fingerprint" in caplog.text, caplog.text.count("fitting to"), path.exists()) == (True, 1, True)


def test_fit_checkpoint_of_changed_code_is_not_resumed(run, stored, monkeypatch):
    monkeypatch.setattr(recipe, "CHECKPOINT_INTERVAL_SECONDS", 0)
    STATE["failing_step"] = 7
    with pytest.raises(bench.BenchError, match="injected fault"):
        run(LearningAttack(), samples=5)
    STATE.update(failing_step=None, scale=0.5)
    assert stored(run(LearningAttack(), samples=5))["distance"].max() == pytest.approx(0.15, abs=1e-5)


def test_fit_is_computed_again_for_changed_custom_training_split(run, plugins, caplog):
    dataset = plugins["mnist"]
    for count in (100, 100, 50):
        plugins["mnist"] = replace(
            dataset, load=lambda split, count=count: dataset.load(split).first(count if split == "train" else 200)
        )
        run(ADVGAN, samples=5)
    assert caplog.text.count("fitting to") == 2


def test_shards_of_changed_code_are_not_resumed(run, stored, shard_calls):
    interrupt_run(run, GlobalAttack(), 3)
    STATE["scale"] = 0.5
    assert stored(run(GlobalAttack()))["distance"] == pytest.approx(0.15, abs=1e-5)


def test_built_in_run_is_reused_unless_rerun_is_set(run, shard_calls):
    first = run("noise", samples=20)
    assert run("noise", samples=20).equals(first)
    assert shard_calls == [0, 1]
    interrupt_run(run, "noise", 1, samples=20, rerun=True)
    assert run("noise", samples=20, rerun=True).run_id == first.run_id
    assert shard_calls == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("attack", "expected"),
    [("torchattacks/fgsm", True), ("transfer", True), ("transfer:source=model.py:load", False), (FileAttack, False)],
)
def test_only_built_in_code_is_provable(attack, expected):
    (planned_job,) = planning.plan_jobs(EvaluationConfig(attack, "mnist", "standard", samples=1))
    assert provenance.is_provable(planned_job) == expected


@pytest.mark.parametrize("change", [{"threshold": 1.1}, {"rejected_batch_size": 7}])
def test_changed_judge_scores_again_and_keeps_old_file(run, caplog, change):
    STATE["threshold"] = 0.0
    old = run("noise", eps=0.01, samples=7, judge="threshold")
    STATE.update(change)
    new = run("noise", eps=0.01, samples=7, judge="threshold")
    assert (old.judge_agreement, new.judge_agreement) == (100, 0)
    assert old.judge_hash != new.judge_hash
    assert "accepts 0 images instead of 7" in caplog.text
    assert len(list(Path("results").rglob("verdicts-*"))) == 2


@pytest.mark.parametrize("module", ["sibling", "sibling_package/values"])
def test_sibling_edit_with_same_size_and_time_is_loaded(module):
    path = Path(f"{module}.py")
    path.parent.mkdir(exist_ok=True)
    Path("main.py").write_text(f"from {module.replace('/', '.')} import VALUE")
    for value in range(3):
        path.write_text(f"VALUE = {value}")
        os.utime(path, (1e9, 1e9))
        if value == 0:
            py_compile.compile(path)  # The bytecode cache of an earlier process.
        else:
            assert file_loader.load_from_file("main.py", "VALUE") == value


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("pattern", ["examples.npz", "verdicts-*.npz"])
def test_truncated_file_is_named_and_recomputed(run, caplog, pattern):
    first = run("noise", samples=5, judge="panel")
    (path,) = Path("results").rglob(pattern)
    expected = dict(np.load(path))
    truncate_file(path)
    assert run("noise", samples=5, judge="panel").equals(first)
    assert f"{path} is truncated" in caplog.text
    np.testing.assert_equal(dict(np.load(path)), expected)


def test_truncated_shard_is_named_and_recomputed(run, stored, shard_calls, caplog):
    interrupt_run(run, "noise", 3)
    (path,) = Path("results").rglob("1.npz")
    truncate_file(path)
    row = run("noise")
    assert f"{path} is truncated" in caplog.text
    assert shard_calls == [0, 1, 2, 1, 3]
    np.testing.assert_equal(stored(row), stored(run("noise", out="expected"), "expected"))


@pytest.mark.parametrize(
    ("partial_name", "lock_name"),
    [
        ("data/fits/.0.partial", "data/fits/fit.lock"),
        ("results/runs/other/.0.partial", "results/runs/other/.lock"),
        ("results/runs/other/shards/.0.partial", "results/runs/other/.lock"),
    ],
)
def test_partial_file_is_removed_unless_its_writer_is_live(run, partial_name, lock_name):
    path = Path(partial_name)
    path.parent.mkdir(parents=True)
    path.touch()
    with FileLock(lock_name):
        run("noise", samples=1)
    assert path.exists()
    run("noise", samples=1)
    assert not path.exists()


def train_linear(spec="mnist/linear", directory="trained", **options):
    STATE["steps"] = []
    return weights.read_tensors(trainer.train_recipe(spec, Path(directory), "cpu", **options))["1.weight"]


@pytest.mark.parametrize(
    ("spec", "change", "step_count"),
    [("mnist/linear:seed=1", {}, 0), ("mnist/linear", {"scale": 2}, 4), ("mnist/linear", {"step_3_scale": 2}, 14)],
)
def test_train_replaces_different_weights_only_with_force(spec, change, step_count):
    old = train_linear()
    assert torch.equal(train_linear(), old)
    STATE.update(change)
    with pytest.raises(bench.UsageError, match=r"mnist-linear\.safetensors already exists.*--force"):
        train_linear(spec)
    assert len(STATE["steps"]) == step_count
    assert torch.equal(weights.read_tensors(Path("trained/mnist-linear.safetensors"))["1.weight"], old)
    new = train_linear(spec, force=True)
    assert torch.equal(new, train_linear(spec, "expected"))
    assert not torch.equal(new, old)


@pytest.mark.parametrize(("scale", "first_step"), [(1, 7), (2, 0)])
def test_train_resumes_only_checkpoint_of_same_code(monkeypatch, scale, first_step):
    monkeypatch.setattr(recipe, "CHECKPOINT_INTERVAL_SECONDS", 0)
    STATE["failing_step"] = 7
    with pytest.raises(KeyboardInterrupt):
        train_linear()
    Path("trained/.0.partial").touch()
    STATE.update(failing_step=None, scale=scale)
    resumed = train_linear()
    assert STATE["steps"] == [0, 1, 5, 9, *range(first_step, 10)]
    assert torch.equal(resumed, train_linear(directory="expected"))
    assert not Path("trained/.0.partial").exists()
