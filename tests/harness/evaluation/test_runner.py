"""Run ids, reuse, resuming, fits and counted costs."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.attacks.pgd import PGD
from bench.core import recipe
from bench.targets.classifiers.bundled import mnist_standard
from bench.targets.judges import networks

NOISE_PLUGIN = """
from dataclasses import dataclass
import torch, bench
from {helper} import SIGN

@dataclass(frozen=True)
class Noise(bench.Attack):
    scale: float = 1.0
    def run(self, model, batch):
        return (batch.images + SIGN * torch.randn_like(batch.images).sign() * batch.eps * self.scale).clamp(0, 1)
"""


class FaultInjector:
    """Counts call_count and raises at a chosen one. Tests configure it without changing any attack's source."""

    call_count = 0
    failing_call = None

    def record_call(self):
        self.call_count += 1
        if self.call_count == self.failing_call:
            raise RuntimeError("injected fault")


FAULT_INJECTOR = FaultInjector()


@pytest.fixture(autouse=True)
def reset_fault_injector():
    FAULT_INJECTOR.call_count, FAULT_INJECTOR.failing_call = 0, None


@dataclass(frozen=True)
class Jitter(bench.Attack):
    def run(self, model, batch):
        FAULT_INJECTOR.record_call()
        model(batch.images)
        noise = torch.rand_like(batch.images) * float(np.random.rand())
        return (batch.images + noise * batch.eps).clamp(0, 1)


@dataclass(frozen=True)
class Universal(bench.Attack):
    steps: int = 6

    def fit(self, model, context):
        pattern = nn.Embedding(1, 784)
        adam = torch.optim.Adam(pattern.parameters(), 0.1)
        for _, images, labels in context.batches(self.steps, 10, pattern=pattern, adam=adam):
            if not context.replay:
                FAULT_INJECTOR.record_call()
            noisy = images + pattern.weight.view(context.shape).tanh() * context.eps + torch.randn_like(images) / 9
            adam.zero_grad()
            (-nn.functional.cross_entropy(model(noisy), labels)).backward()
            adam.step()
        return {"pattern": pattern.weight.view(context.shape).tanh()}

    def run(self, model, batch):
        return (batch.images + batch.state["pattern"] * batch.eps).clamp(0, 1)


def test_custom_attack_runs_again_and_keeps_its_identical_record(run, caplog):
    first, second = run(Jitter()), run(Jitter())
    assert FAULT_INJECTOR.call_count == 2
    assert first.equals(second)
    assert f"same result as the stored run {first.run_id}" in caplog.text


def test_run_id_changes_with_every_input_that_affects_images(run, no_judge, no_normalization_check):
    modified_model = mnist_standard()
    modified_model[-1].bias[0] += 1e-4
    changes = [{}, {"seed": 1}, {"samples": 11}, {"eps": 0.2}, {"norm": "l2"}, {"targeted": True}, {"target": "robust"}]
    changes += [{"attack": "pgd:steps=3"}, {"attack": "pgd:steps=2,loss=cw"}, {"attack": "bim:steps=2"}]
    changes += [{"target": mnist_standard()}, {"target": modified_model}]
    ids = [run(**{"attack": "pgd:steps=2", "samples": 10, **change}).run_id for change in changes]
    assert len(set(ids)) == len(changes)


def test_equivalent_specs_have_same_run_id(run):
    equivalent_specs = [("pgd:steps=2", None), (" pgd: steps = 2, loss=CE, ", "0.3"), (PGD(steps=2), "3/10")]
    assert len({run(attack, eps=eps).run_id for attack, eps in equivalent_specs}) == 1


class TemperatureScaled(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.inner, self.temperature = mnist_standard(), temperature

    def forward(self, images):
        return self.inner(images.view(-1, 784).view(-1, 1, 28, 28)) / self.temperature


def test_module_is_identified_by_outputs_and_not_modified(run, no_normalization_check):
    model = TemperatureScaled(1).train().requires_grad_()
    assert run("fgsm", target=model).run_id != run("fgsm", target=TemperatureScaled(9)).run_id
    assert model.training
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_softmax_output_does_not_inflate_robustness(run):
    plain, with_softmax = mnist_standard(), nn.Sequential(mnist_standard(), nn.Softmax(1))
    rows = [run("cw:steps=20,searches=2", target=model, samples=10) for model in (plain, with_softmax)]
    assert rows[1].median_distance == pytest.approx(rows[0].median_distance, rel=0.02)


def test_editing_plugin_or_sibling_module_changes_run_id(run):
    Path("sign_helper.py").write_text("SIGN = 1")
    Path("custom.py").write_text(NOISE_PLUGIN.format(helper="sign_helper"))
    ids = [run("custom.py:Noise").run_id, run("custom.py:Noise").run_id]
    Path("custom.py").write_text(NOISE_PLUGIN.format(helper="sign_helper").replace("1.0", "0.5"))
    ids.append(run("custom.py:Noise:scale=1").run_id)
    Path("sign_helper.py").write_text("SIGN = -1")
    ids.append(run("custom.py:Noise:scale=1").run_id)
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


def test_redefining_attack_in_notebook_changes_run_id(run):
    def run_cell(scale, shift):
        namespace = {"__name__": "notebook", "bench": bench, "SCALE": scale}
        body = f"(batch.images * SCALE + {shift}).clamp(0, 1)"
        exec(f"class Dim(bench.Attack):\n def run(self, model, batch): return {body}", namespace)
        return run(namespace["Dim"]).run_id

    assert run_cell(0.9, 0) == run_cell(0.9, 0)
    assert len({run_cell(0.9, 0), run_cell(0.8, 0), run_cell(0.9, 0.1)}) == 3


def test_interrupted_run_resumes_to_same_result(run, stored):
    expected = run(Jitter(), samples=600, out="expected")
    FAULT_INJECTOR.call_count, FAULT_INJECTOR.failing_call = 0, 3
    with pytest.raises(bench.BenchError, match="Jitter failed: RuntimeError: injected fault"):
        run(Jitter(), samples=600)
    resumed = run(Jitter(), samples=600)
    assert FAULT_INJECTOR.call_count == 3 + 2 + 1  # The failed run, the replays of the stored shards, and the last.
    assert resumed.forward_passes == 600
    np.testing.assert_equal(stored(resumed), stored(expected, "expected"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_caller_grad_mode_and_autocast_do_not_affect_results(run, stored, full_data, mode):
    for attack in ("pgd:steps=2", Universal()):
        plain = run(attack, out="plain")
        with mode():
            wrapped = run(attack, refit=True)
        np.testing.assert_equal(stored(wrapped), stored(plain, "plain"))


def test_caller_random_state_is_preserved(run):
    before = torch.get_rng_state()
    run("pgd:steps=1")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("attack", "passes"),
    [("fgsm:early_stop=false", 1), ("bim:steps=3,early_stop=no", 3), ("pgd:steps=7,early_stop=0", 7)],
)
def test_passes_are_counted_exactly(run, attack, passes):
    row = run(attack, samples=260)
    assert row.forward_passes == row.backward_passes == 260 * passes


def test_targets_cycle_through_other_classes_equally_for_all_attacks(run, stored):
    first, second = (stored(run(attack, samples=300, targeted=True, seed=3)) for attack in ("fgsm", Jitter()))
    assert np.array_equal(first["targets"], second["targets"])
    for label in range(10):
        counts = Counter(first["targets"][first["labels"] == label].tolist())
        assert set(counts) == set(range(10)) - {label}
        assert max(counts.values()) - min(counts.values()) <= 1


def test_cached_fit_is_reused_and_its_cost_reported(run, full_data):
    first, other_seed = run(Universal()), run(Universal(), seed=1)
    assert FAULT_INJECTOR.call_count == 6
    assert first.fit_passes == other_seed.fit_passes == 120
    assert first.forward_passes == 0
    assert run(Universal(), seed=1, refit=True).run_id != other_seed.run_id
    for change in ({"eps": 0.1}, {"target": "robust"}, {"attack": Universal(steps=5)}):
        FAULT_INJECTOR.call_count = 0
        run(**{"attack": Universal(), **change})
        assert FAULT_INJECTOR.call_count >= 5


def test_interrupted_fit_resumes_to_same_result(run, full_data, monkeypatch):
    expected = run(Universal(), out="expected")
    monkeypatch.setattr(recipe, "CHECKPOINT_INTERVAL_SECONDS", 0)
    FAULT_INJECTOR.call_count, FAULT_INJECTOR.failing_call = 0, 4
    with pytest.raises(bench.BenchError):
        run(Universal(), refit=True)
    resumed = run(Universal(), refit=True)
    assert FAULT_INJECTOR.call_count == 7
    assert (resumed.run_id, resumed.fit_passes) == (expected.run_id, expected.fit_passes)


def test_corrupt_fit_is_reported(run, full_data):
    run(Universal())
    (path,) = (full_data / "fits").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(bench.BenchError, match="is corrupt; --refit"):
        run(Universal())


def test_changed_judge_rescores_stored_images(run, monkeypatch, caplog):
    first = run("noise", eps=0.1)
    rejecting_judge = networks.mnist_panel()
    rejecting_judge.calibration.gate.fill_(1)
    monkeypatch.setattr(networks, "mnist_panel", lambda: rejecting_judge)
    second = run("noise", eps=0.1)
    assert f"reusing the finished run {first.run_id}" in caplog.text
    assert first.judge_agreement > 50
    assert second.judge_agreement == 0
    assert second.judge_hash != first.judge_hash


def test_record_stores_resolved_settings(run, stored):
    row = run("pgd", samples=3)
    record = json.loads(Path(f"results/runs/{row.run_id}/record.json").read_text())
    assert record["format"] == 5
    assert record["settings"] == "steps=100,step_size=0.0075,loss=ce,early_stop=true,restarts=1"
    arrays = stored(row)
    assert (arrays["images"].dtype, arrays["images"].shape) == (np.float32, (3, 1, 28, 28))
    assert (arrays["labels"].tolist(), arrays["targets"].tolist()) == ([7, 2, 1], [-1, -1, -1])
