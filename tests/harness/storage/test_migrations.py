"""Files from 0.1.0 and earlier versions are migrated on reading. The fixtures are never regenerated."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import bench
from bench.attacks.gan.refiner import RefinerUNet
from bench.core.config import EvaluationConfig
from bench.evaluation import fit_cache, planning
from bench.storage.migrations import migrate_fit_tensors
from bench.storage.records import unpack_mask
from bench.storage.run_directory import RunDirectory, find_run
from bench.targets.datasets.mnist import MNIST

FIXTURES = Path(__file__).parents[2] / "fixtures"
MODEL_SOURCE = '''from bench.targets.classifiers.bundled import mnist_standard
def load():
    """A docstring."""
    return mnist_standard()
'''


def copy_run(version):
    (directory,) = Path(shutil.copytree(FIXTURES / f"format-{version}/runs", "results/runs")).iterdir()
    return RunDirectory(directory)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_outcomes_are_read_from_the_arrays_before_format_4(version):
    run = copy_run(version)
    record = run.read_record()
    assert unpack_mask(record.outcomes, record.samples).sum() == record.successes
    for result in record.verdicts.values():
        assert unpack_mask(result.outcomes, record.samples).sum() == result.successes


def test_format_3_run_with_corrupt_arrays_is_listed_without_outcomes(command):
    run = copy_run(3)
    run.arrays_path.write_bytes(b"corrupt")
    assert run.read_record().outcomes is None
    assert len(command("leaderboard --format csv").rows) == 1


def test_costs_of_a_format_4_submission_are_unknown(command):
    np.save("images.npy", MNIST.load("test").take(slice(5))[0].numpy())
    run = find_run(Path("results"), bench.score("images.npy", "mnist").run_id[0])
    content = json.loads(run.record_path.read_text())
    assert content["forward_passes"] is None
    costs = {"forward_passes": 0, "backward_passes": 0, "attack_seconds": 0.01}
    run.record_path.write_text(json.dumps(content | costs | {"format": 4}))
    (row,) = command("leaderboard --format csv").rows
    assert [row[name] for name in costs] == ["", "", ""]


def test_color_refiner_without_tone_gains_an_identity_layer():
    old_refiner, new_refiner = RefinerUNet((3, 32, 32), 10, 4), RefinerUNet((3, 32, 32), 10, 4)
    old_refiner.tone = None
    torch.nn.init.normal_(old_refiner.write.weight, std=0.1)
    tensors = migrate_fit_tensors(old_refiner.state_dict() | {"history": torch.zeros(1, 2)})
    del tensors["history"]
    new_refiner.load_state_dict(tensors)
    inputs = torch.rand(9, 3, 32, 32), torch.arange(9), torch.arange(1, 10)
    torch.testing.assert_close(new_refiner(*inputs), old_refiner(*inputs))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_current_refiner_is_unchanged(shape):
    tensors = RefinerUNet(shape, 10, 4).state_dict() | {"history": torch.zeros(1, 2)}
    assert migrate_fit_tensors(tensors) is tensors


@pytest.mark.parametrize(
    "attack", ["advgan:steps=2,batch_size=8,width=2", "adaptive-gan:steps=2,batch_size=8,retouch=1"]
)
def test_fit_cached_by_0_1_0_is_reused(command, data, attack):
    shutil.copytree(FIXTURES / "release-0.1.0/fits", data / "fits")
    outcome = command("run --dataset mnist --target standard --samples 9 --format csv --attack", attack)
    assert "using the fit cached in" in outcome.err
    assert (outcome.rows[0]["fit_passes"], outcome.rows[0]["violations"]) == ("32", "0")
    assert len(list((data / "fits").iterdir())) == 2


@dataclass(frozen=True)
class RandomOffset(bench.Attack):
    version = "1"

    def fit(self, model, context):
        return {"offset": torch.rand(()) / 4}

    def run(self, model, batch):
        return (batch.images + batch.state["offset"]).clamp(0, 1)


def test_fit_under_a_verbatim_key_is_reused_even_after_a_comment_is_edited(run, data, monkeypatch):
    Path("model.py").write_text(MODEL_SOURCE)
    run_id = run(RandomOffset(), target="model.py:load").run_id
    (job,) = planning.plan_jobs(EvaluationConfig(RandomOffset(), "mnist", "model.py:load"))
    (path,) = data.glob("fits/*.safetensors")
    path.rename(path.with_name(fit_cache._build_file_name(job, verbatim=True)))
    assert not path.exists()
    monkeypatch.setattr(fit_cache, "_compute_fit", lambda *arguments: pytest.fail("the fit was not reused"))
    assert run(RandomOffset(), target="model.py:load").run_id == run_id
    Path("model.py").write_text(f"# A comment.\n{MODEL_SOURCE}")
    assert run(RandomOffset(), target="model.py:load").run_id == run_id


def test_verify_accepts_the_verbatim_digest_of_a_custom_target(run, command):
    Path("model.py").write_text(MODEL_SOURCE)
    directory = find_run(Path("results"), run("fgsm", target="model.py:load").run_id)
    (job,) = planning.plan_jobs(EvaluationConfig("fgsm", "mnist", "model.py:load"))
    content = json.loads(directory.record_path.read_text())
    content["digests"]["target"] = job.target.verbatim_digest
    directory.record_path.write_text(json.dumps(content))
    assert command("verify --target model.py:load", directory.path.name).status == 0
