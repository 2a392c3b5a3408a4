"""Measure the robust accuracy, passes and time of `triage` on models with published or exact results.

python tests/speed/triage.py [BENCHMARK ...] [--samples N] [--budget N] [--hardest N] [--device NAME]

`l1` needs the `speed` extra. On a CPU, seconds are CPU time: set OMP_NUM_THREADS=1 to compare them.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

import bench
from bench import Batch, kit
from bench.attacks.triage.attack import Triage
from bench.evaluation.job import SHARD_SIZE
from bench.models import acceleration
from bench.models.query_counter import QueryCounter
from bench.plugins import registry
from bench.utils import devices
from bench.utils.seeding import use_seed

CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared/checkpoints"
SCREENING_BUDGET = 20


def get_time(device):
    return time.process_time() if device.type == "cpu" else devices.get_synchronized_time(device)


def load_salman_mlp():
    layers = nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    return bench.load_into(nn.Sequential(*layers), CHECKPOINTS / "mnist_salman_LPD_MLP_B_0.1.pth")


def load_wong_kolter_convnet():
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)]
    return bench.load_into(nn.Sequential(*layers), CHECKPOINTS / "mnist_wk17a_linf0.1.pth")


class Benchmark:
    """A model and its first test images, under one threat model."""

    def __init__(self, title, model, dataset, samples, norm, eps, device):
        self.model, self.device = model.eval().requires_grad_(False).to(device), device
        images, labels = registry.load_plugin("datasets", dataset).load("test").to(device).take(slice(samples))
        self.batch = Batch(images, labels, eps=eps, norm=norm)
        self.search_model = acceleration.accelerate_model(title, self.model, images[:8], self.model(images[:8]))
        print(f"{title}: {len(labels):,} images, {norm} {eps:g}", flush=True)

    def run_triage(self, attack, batch, counter):
        """Return the margins after `attack`, which runs in shards as in `bench run`."""
        margins = []
        for index, indices in enumerate(torch.arange(len(batch), device=self.device).split(SHARD_SIZE)):
            with use_seed(self.device, 0, "shard", index):
                images = attack.run(counter.wrap_model(self.search_model), batch[indices])
            margins.append(kit.evaluate_margin(self.model, images, batch[indices]))
        return torch.cat(margins)

    def measure_triage(self, budget, hardest_count=None):
        """Run `triage`. With `hardest_count`, only that many near misses of a short first run get `budget`."""
        counter, start = QueryCounter(self.device), get_time(self.device)
        margins = self.run_triage(Triage(SCREENING_BUDGET if hardest_count else budget), self.batch, counter)
        if hardest_count:
            indices = margins.where(margins <= 0, -torch.inf).topk(hardest_count).indices.sort().values
            margins[indices] = self.run_triage(Triage(budget), self.batch[indices], counter)
        self.print_row("triage", margins, start, f"{counter.passes.sum() / len(margins):.0f} passes per image")

    def measure_autoattack(self):
        from pyautoattack import AutoAttack

        batch, start = self.batch, get_time(self.device)
        attack = AutoAttack(self.model, norm=batch.norm.capitalize(), eps=batch.eps, seed=0, device=self.device)
        images = attack.run_standard_evaluation(batch.images, batch.labels, batch_size=len(batch))[0]
        self.print_row("pyautoattack", kit.evaluate_margin(self.model, images, batch), start)

    def print_row(self, name, margins, start, details=""):
        accuracy, seconds = 100 * (margins <= 0).float().mean(), get_time(self.device) - start
        print(f"  {name:14}robust accuracy {accuracy:6.2f}%  {seconds:8.1f} s  {details}", flush=True)


def measure_exact(options):
    for title, model in (
        ("Salman et al., exactly 85.55%", load_salman_mlp()),
        ("Wong and Kolter, exactly 95.62%", load_wong_kolter_convnet()),
    ):
        benchmark = Benchmark(title, model, "mnist", options.samples or 10_000, "linf", 0.1, options.device)
        benchmark.measure_triage(options.budget, options.hardest)


def measure_trades(options):
    model = registry.load_plugin("targets", "trades", "mnist")()
    benchmark = Benchmark("TRADES", model, "mnist", options.samples or 10_000, "linf", 0.3, options.device)
    benchmark.measure_triage(options.budget, options.hardest)


def measure_l1(options):
    for title, model, dataset, samples, eps in (
        ("Salman et al.", load_salman_mlp(), "mnist", 100, 6),
        ("MNIST robust", registry.load_plugin("targets", "robust", "mnist")(), "mnist", 60, 10),
        ("CIFAR-10 robust", registry.load_plugin("targets", "robust", "cifar10")(), "cifar10", 24, 12),
    ):
        benchmark = Benchmark(title, model, dataset, options.samples or samples, "l1", eps, options.device)
        benchmark.measure_triage(options.budget)
        benchmark.measure_autoattack()


BENCHMARKS = {"exact": measure_exact, "trades": measure_trades, "l1": measure_l1}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=list(BENCHMARKS))
    parser.add_argument("--samples", type=int, help="by default 10,000, or up to 100 for l1")
    parser.add_argument("--budget", type=int, help="triage's setting")
    parser.add_argument("--hardest", type=int, help="give the budget only to this many near misses of a short run")
    parser.add_argument("--device", type=devices.select_device, default="auto")
    options = parser.parse_args()
    with devices.use_full_precision(options.device):
        for name in options.benchmarks or BENCHMARKS:
            BENCHMARKS[name](options)
