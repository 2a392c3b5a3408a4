"""`bench check` passes the built-in attacks, and reports each common defect."""

from pathlib import Path

import pytest

from bench.plugins.attack_loader import load_attack

PLUGIN = """
import time, torch
import bench.kit

class CustomAttack(bench.Attack):
    threats = ("linf",)

    def run(self, model, batch):
        images = batch.images.requires_grad_()
        loss = bench.kit.compute_attack_loss(model(images), batch, "ce").sum()
        step = torch.autograd.grad(loss, images)[0].sign() * batch.eps
        result = (images + step).clamp(0, 1)
        {}
        return result
"""


@pytest.mark.parametrize("attack", ["fgsm", "bim", "pgd:restarts=2", "cw", "triage"])
def test_built_in_attacks_pass_check(command, attack):
    outcome = command("check", attack)
    assert (outcome.status, "FAIL" in outcome.out) == (0, False), outcome.out
    assert outcome.out.count("ok") == 14 * len(load_attack(attack)[1].threats)


@pytest.mark.parametrize(
    ("attack", "dataset"),
    [
        ("adaptive-gan:steps=60,keeper=0,likeness=0,anchor=1", "mnist"),
        ("adaptive-gan", "cifar10"),
        ("advgan:width=8", "mnist"),
        ("hopskipjump:queries=300", "mnist"),
        ("latent-search:steps=20", "mnist"),
        ("lbfgs", "cifar10"),
        ("noise", "cifar10"),
        ("square:queries=200", "cifar10"),
        ("substitute:queries=3000,seeds=3000,layers=d64 d64,inner=pgd:steps=9", "mnist"),
        ("transfer:inner=fgsm", "cifar10"),
    ],
)
def test_other_attack_families_pass_check(command, full_data, attack, dataset):
    outcome = command("check --dataset", dataset, attack)
    assert outcome.status == 0, outcome.out
    assert not list(full_data.glob("fits/*"))


@pytest.mark.parametrize(
    "statement",
    ["pass", "result = result * torch.ones(28, 28).to(images.device)", "result = result * torch.tensor(1.0)"],
)
def test_correct_plugin_passes_check(command, statement):
    Path("custom.py").write_text(PLUGIN.format(statement))
    assert command("check custom.py:CustomAttack").status == 0


@pytest.mark.parametrize(
    ("defect", "check", "expected_message"),
    [
        ("result = result.flatten(1)", "shape", "must return images of shape (30, 1, 28, 28)"),
        ("raise KeyError('oops')", "shape", "it raises KeyError: 'oops'"),
        ("result = images + step", "bounds", ".clamp(0, 1)"),
        ("result = (images + 2 * step).clamp(0, 1)", "bounds", "beyond eps under linf"),
        ("result = result / 0", "bounds", "not finite"),
        ("result = images", "goal", "fools a linear model on no image"),
        ("result = (images + step.roll(1, 0)).clamp(0, 1)", "goal", "misses batch.targets"),
        ("result = images.lerp(result, 1 - time.perf_counter() * 999 % 0.1)", "seeding", "global generators"),
        ("result = result.squeeze().unsqueeze(1)", "batch of one", "must return images of shape (1, 1, 28, 28)"),
        ("result = result * (torch.zeros(28, 28) + 1)", "device", "torch.zeros in line 13 stays on the CPU"),
        ("model.train()", "leaves the model", "train mode"),
        ("model.requires_grad_()", "leaves the model", "changes the model's parameters"),
    ],
)
def test_check_reports_each_defect_with_its_fix(command, defect, check, expected_message):
    Path("custom.py").write_text(PLUGIN.format(defect))
    outcome = command("check custom.py:CustomAttack")
    failures = [line for line in outcome.out.splitlines() if "FAIL" in line]
    assert outcome.status == 1
    assert any(f"FAIL  {check}: " in line and expected_message in line for line in failures), outcome.out
    assert check == "bounds" or all(f"FAIL  {check}: " in line for line in failures), outcome.out
