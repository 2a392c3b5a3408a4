"""Time the native attacks against foolbox, torchattacks and AutoAttack, called directly, with the result of each.

python tests/speed/peers.py [BENCHMARK ...] [--samples N] [--device NAME]      needs the `speed` extra
"""

import argparse
import math
import tempfile
import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path

import torch

import bench
from bench import kit
from bench.attacks.pgd import PGD
from bench.evaluation import scoring
from bench.models import loading
from bench.plugins import registry
from bench.utils import devices

with warnings.catch_warnings(action="ignore"):
    import foolbox
    import torchattacks

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
RESNET_PATH = TESTS_DIRECTORY.parents[1] / "shared/checkpoints/cifar10_resnet20-12fca82f.th"
BATCH_SIZES = {"cpu": (64, 128, 256), "cuda": (1000, 2500, 10_000)}
REPEAT_THRESHOLD_SECONDS = 2
"""A faster attack is timed three times, and its minimum counts."""
FOOLBOX_CW_RATE = {"mnist": 1.0, "cifar10": 0.03}
TORCHATTACKS_CW_SETTINGS = {"c": 10, "lr": 0.02}
"""The best of a few settings. Their defaults are far weaker at these numbers of steps."""


@dataclass
class Result:
    name: str
    seconds: float
    success: float
    median: float | None = None

    def print_row(self, native=None):
        """Print this result, with its time relative to the result `native` if that is given."""
        metric = f"success {self.success:6.2f}%" if self.median is None else f"median {self.median:.3f}"
        ratio = f"{self.seconds / native.seconds:6.2f}x the time of {native.name}" if native else ""
        print(f"  {self.name:42}{self.seconds:9.3f} s  {metric}  {ratio}", flush=True)
        return self


def measure_fastest(measure):
    """Return the result of `measure`, or the fastest of three if it takes under `REPEAT_THRESHOLD_SECONDS`."""
    results = [measure()]
    if results[0].seconds < REPEAT_THRESHOLD_SECONDS:
        results += [measure(), measure()]
    return min(results, key=attrgetter("seconds"))


class Benchmark:
    """A target and its test images, on which native and peer attacks are timed."""

    def __init__(self, title, dataset, name, samples, device, eps=None):
        self.dataset, self.name, self.device = registry.load_plugin("datasets", dataset), name, device
        self.model = loading.load_target(name, self.dataset, device).model
        self.eps = self.dataset.eps["linf"] if eps is None else eps
        self.images, self.labels = self.dataset.load("test").to(device).take(slice(samples))
        self.foolbox_model = foolbox.PyTorchModel(self.model, bounds=(0, 1), device=device)
        print(f"{title}: {dataset} {Path(name).name}, {len(self.labels):,} images")

    def measure_native(self, attack, minimizes=False):
        def measure():
            with tempfile.TemporaryDirectory() as output_directory:
                options = {"samples": len(self.labels), "eps": None if minimizes else self.eps}
                row = bench.run(
                    attack, self.dataset.name, self.name, device=str(self.device), out=output_directory, **options
                ).iloc[0]
            return Result(attack, row.attack_seconds, row.success_rate, row.median_distance if minimizes else None)

        return measure_fastest(measure).print_row()

    def bind_foolbox(self, attack, **options):
        return partial(attack.run, self.foolbox_model, **options)

    @cached_property
    def batch_size(self):
        """The batch size at which a peer's BIM is fastest."""
        sizes = BATCH_SIZES[self.device.type]
        images, labels = self.dataset.load("test").to(self.device).take(slice(max(sizes)))
        attack = torchattacks.BIM(self.model, steps=5)
        return min(sizes * 3, key=lambda size: self._run_in_batches(attack, images, labels, size)[0])

    def _run_in_batches(self, attack, images, labels, size):
        start = devices.get_synchronized_time(self.device)
        adversarial_images = torch.cat(
            [attack(x, y) for x, y in zip(images.split(size), labels.split(size), strict=True)]
        )
        return devices.get_synchronized_time(self.device) - start, adversarial_images.detach()

    def measure_peer(self, name, attack, minimizes=False):
        def measure():
            seconds, adversarial_images = self._run_in_batches(attack, self.images, self.labels, self.batch_size)
            is_adversarial = scoring.predict_classes(self.model, adversarial_images) != self.labels
            distances = kit.compute_distance(adversarial_images, self.images, "l2").where(is_adversarial, torch.inf)
            distances[scoring.predict_classes(self.model, self.images) != self.labels] = 0
            median = float(distances.quantile(0.5).nan_to_num(torch.inf, torch.inf)) if minimizes else None
            return Result(name, seconds, 100 * float(is_adversarial.float().mean()), median)

        return measure_fastest(measure)


def compare_at_same_settings(benchmark, attacks=("fgsm", "bim", "pgd")):
    eps, model = benchmark.eps, benchmark.model
    pgd = PGD().resolve(benchmark.dataset, "linf", eps)
    steps = {"abs_stepsize": pgd.step_size, "steps": pgd.steps}
    peers = {
        "fgsm": (torchattacks.FGSM(model, eps), foolbox.attacks.FGSM()),
        "bim": (
            torchattacks.BIM(model, eps, pgd.step_size, pgd.steps),
            foolbox.attacks.LinfBasicIterativeAttack(**steps),
        ),
        "pgd": (torchattacks.PGD(model, eps, pgd.step_size, pgd.steps), foolbox.attacks.LinfPGD(**steps)),
    }
    for attack in attacks:
        native = benchmark.measure_native(attack)
        benchmark.measure_peer("torchattacks", peers[attack][0]).print_row(native)
        benchmark.measure_peer("foolbox", benchmark.bind_foolbox(peers[attack][1], epsilon=eps)).print_row(native)


def compare_gradient_attacks(samples, device):
    for dataset in ("mnist", "cifar10"):
        compare_at_same_settings(Benchmark("The same settings", dataset, "robust", samples, device))


def compare_on_resnet(samples, device):
    if not RESNET_PATH.exists():
        print(f"Skipped the ResNet-20: {RESNET_PATH} does not exist")
        return
    name = f"{TESTS_DIRECTORY / 'fixtures/resnet20.py'}:load:path={RESNET_PATH}"
    compare_at_same_settings(Benchmark("PGD-20 at 0.68/255", "cifar10", name, samples, device, 0.68 / 255), ["pgd"])


def compare_at_same_distance(benchmark, native_specs, peers):
    """Compare each peer with the fastest of `native_specs` whose median distance is at most the peer's."""
    native_results = [benchmark.measure_native(attack, minimizes=True) for attack in native_specs]
    for name, attack in peers.items():
        peer_result = benchmark.measure_peer(name, attack, minimizes=True)
        matches = [result for result in native_results if result.median <= peer_result.median < math.inf]
        peer_result.print_row(min(matches, key=attrgetter("seconds"), default=None))


def compare_cw(samples, device):
    for dataset in ("mnist", "cifar10"):
        benchmark, peers = Benchmark("CW", dataset, "robust", samples // 5, device), {}
        for steps, searches in ((25, 4), (50, 6), (100, 6)):
            attack = foolbox.attacks.L2CarliniWagnerAttack(searches, steps, FOOLBOX_CW_RATE[dataset], initial_const=1)
            peers[f"foolbox, {searches} searches of {steps} steps"] = benchmark.bind_foolbox(attack)
        for steps in (30, 100):
            peers[f"torchattacks, {steps} steps"] = torchattacks.CW(
                benchmark.model, steps=steps, **TORCHATTACKS_CW_SETTINGS
            )
        native_specs = [
            f"cw:steps={steps},searches={count}"
            for steps, count in ((8, 2), (12, 2), (12, 3), (18, 2), (25, 2), (35, 2), (100, 3))
        ]
        compare_at_same_distance(benchmark, [*native_specs, "cw"], peers)


def compare_query_attacks(samples, device):
    for dataset in ("mnist", "cifar10"):
        benchmark = Benchmark("Square, 500 queries", dataset, "robust", samples // 2, device)
        native = benchmark.measure_native("square:queries=500")
        benchmark.measure_peer(
            "torchattacks", torchattacks.Square(benchmark.model, eps=benchmark.eps, n_queries=500)
        ).print_row(native)
        benchmark = Benchmark("HopSkipJump", dataset, "standard", samples // 25, device)
        pool = benchmark.dataset.load("train").to(device).take(slice(300))[0]
        start = foolbox.attacks.DatasetAttack()
        start.feed(benchmark.foolbox_model, pool)
        peers = {"foolbox, 10 steps": benchmark.bind_foolbox(foolbox.attacks.HopSkipJumpAttack(start, steps=10))}
        compare_at_same_distance(benchmark, [f"hopskipjump:queries={count}" for count in (500, 1000, 2500)], peers)


def compare_autoattack(samples, device):
    from pyautoattack import AutoAttack

    benchmark = Benchmark("AutoAttack", "cifar10", "robust", min(samples, 1000), device)
    native, peer = (
        benchmark.measure_native("triage"),
        AutoAttack(benchmark.model, eps=benchmark.eps, seed=0, device=device),
    )

    def attack(images, labels):
        return peer.run_standard_evaluation(images, labels, batch_size=len(images))[0]

    benchmark.measure_peer("pyautoattack", attack).print_row(native)


BENCHMARKS = {
    "gradients": compare_gradient_attacks,
    "resnet": compare_on_resnet,
    "cw": compare_cw,
    "queries": compare_query_attacks,
    "autoattack": compare_autoattack,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "benchmarks", nargs="*", choices=[*BENCHMARKS, []], metavar="BENCHMARK", help=f"of {', '.join(BENCHMARKS)}"
    )
    parser.add_argument("--samples", type=int, help="by default 500, or 10,000 on a GPU. Slow attacks use a fraction")
    parser.add_argument("--device", type=devices.select_device, default="auto")
    options = parser.parse_args()
    default_samples = 500 if options.device.type == "cpu" else 10_000
    for name in options.benchmarks or BENCHMARKS:
        BENCHMARKS[name](options.samples or default_samples, options.device)
