"""Time `pgd` and `triage` against torchattacks' PGD and AutoAttack on ResNet-18, with ImageNet photos of 224 pixels.

python tests/speed/large_images.py [pgd] [triage] [--samples N] [--eps EPS] [--device NAME]    needs the `speed` extra

Only the attacks are timed: by CPU time on one thread, which other processes barely distort, or by wall time on a GPU.
"""

import argparse
import runpy
import time
import warnings
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench import kit
from bench.core.config import EvaluationConfig
from bench.evaluation import planning, scoring
from bench.models.acceleration import get_search_model
from bench.models.query_counter import QueryCounter
from bench.utils import devices

TARGET = "timm:resnet18.a1_in1k"
IMAGE_SCRIPT_PATH = Path(__file__).resolve().parents[2] / "docs/example/write_images.py"


def build_torchattacks_pgd(job):
    with warnings.catch_warnings(action="ignore"):
        import torchattacks

    return "torchattacks PGD", torchattacks.PGD(job.target.model, job.eps, job.attack.step_size, job.attack.steps)


def build_autoattack(job):
    from pyautoattack import AutoAttack

    attack = AutoAttack(job.target.model, eps=job.eps, seed=0, device=job.device)
    return "AutoAttack", lambda images, labels: attack.run_standard_evaluation(images, labels)[0]


PEER_BUILDERS = {"pgd": build_torchattacks_pgd, "triage": build_autoattack}


def read_clock(device):
    return time.process_time() if device.type == "cpu" else devices.get_synchronized_time(device)


def measure_seconds(name, run_attack, job, batch):
    """Print the time and the robust accuracy of `run_attack`, a function that returns images. Return the time."""
    torch.manual_seed(0)
    start = read_clock(job.device)
    images = run_attack().detach()
    seconds = read_clock(job.device) - start
    assert kit.compute_distance(images, batch.images, "linf").max() <= job.eps + 1e-6
    correct_count = int((scoring.predict_classes(job.target.model, images) == batch.labels).sum())
    print(f"  {name:20}{seconds:8.2f} s   {correct_count} of {len(batch)} images stay correct", flush=True)
    return seconds


def compare_with_peer(job, attack_name):
    batch = job.build_batch(torch.arange(job.samples), None)
    model = QueryCounter(job.device).wrap_model(get_search_model(job.target))
    for warmed_model in (model, job.target.model):  # The first pass of each shape builds its kernels.
        kit.compute_loss_gradient(warmed_model, batch.images, batch, kit.compute_margin)
    peer_name, peer = PEER_BUILDERS[attack_name](job)
    seconds = measure_seconds(attack_name, lambda: job.attack.run(model, batch), job, batch)
    peer_seconds = measure_seconds(peer_name, lambda: peer(batch.images, batch.labels), job, batch)
    print(f"  speedup: {peer_seconds / seconds:.1f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("attacks", nargs="*", choices=list(PEER_BUILDERS))
    parser.add_argument("--samples", type=int, default=8, help="up to 20, by default 8")
    parser.add_argument("--eps", default="4/255", help="the linf bound, by default 4/255")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    attack_names = options.attacks or list(PEER_BUILDERS)
    torch.set_num_threads(1)
    with TemporaryDirectory() as directory, chdir(directory):
        runpy.run_path(str(IMAGE_SCRIPT_PATH))
        config = EvaluationConfig(
            attack_names, "./images", TARGET, samples=options.samples, eps=options.eps, device=options.device
        )
        print(f"{TARGET}, linf {options.eps}")
        for attack_name, job in zip(attack_names, planning.plan_jobs(config), strict=True):
            compare_with_peer(job, attack_name)


if __name__ == "__main__":
    main()
