"""Compare the distances and the time of `min-norm` with those of foolbox and adv-lib, in every norm.

python tests/speed/min_norm.py [--models ...] [--norms ...] [--attacks PATTERN ...] [--samples N] [--device NAME]

It needs the `adv-lib` extra. Every attack runs on the same search model. The time is CPU time on a CPU. The peers'
per-image results are cached, so a later run with more samples attacks only the additional images.
"""

import argparse
import json
import time
from fnmatch import fnmatch
from pathlib import Path

import torch

from bench import Batch
from bench.core.attack import NORMS
from bench.evaluation import scoring
from bench.models import acceleration, loading
from bench.models.query_counter import QueryCounter
from bench.plugins import registry
from bench.plugins.attack_loader import load_attack
from bench.utils import devices
from bench.utils.seeding import use_seed

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
RESNET_PATH = TESTS_DIRECTORY.parents[1] / "shared/checkpoints/cifar10_resnet20-12fca82f.th"
MODELS = ("mnist/robust", "mnist/trades", "cifar10/robust", "cifar10/resnet20")
NATIVE_ATTACKS = ("min-norm:passes=500", "min-norm:passes=1000")
ADV_LIB_FMN = "adv-lib/fmn:steps=1000"
ADV_LIB_PDPGD = "adv-lib/pdpgd:num_steps=1000"
ADV_LIB_APGD = "adv-lib/apgd-minimal:binary_search_steps=10"
PEERS = {
    "linf": ("foolbox/fmn:steps=500,max_stepsize=10", ADV_LIB_PDPGD, f"{ADV_LIB_FMN},alpha_init=10", ADV_LIB_APGD),
    "l2": (
        "foolbox/ddn:steps=500",
        "adv-lib/ddn:steps=1000",
        "adv-lib/pdgd:num_steps=1000",
        "adv-lib/alma:init_lr_distance=0.1",
        ADV_LIB_FMN,
        ADV_LIB_APGD,
    ),
    "l1": (
        "foolbox/fmn:steps=500",
        ADV_LIB_PDPGD,
        "adv-lib/alma:init_lr_distance=0.5",
        ADV_LIB_FMN,
        f"{ADV_LIB_APGD},use_large_reps=true",
    ),
    "l0": ("foolbox/fmn:steps=500", "adv-lib/sigma-zero", ADV_LIB_FMN, ADV_LIB_PDPGD),
}
"""foolbox at 1,000 passes and adv-lib at 2,000. The step sizes are those of AttackBench's configurations."""


class Benchmark:
    """A target and its test images."""

    def __init__(self, model_name, options):
        self.model_name, self.options = model_name, options
        dataset_name, target_name = model_name.split("/")
        if target_name == "resnet20":
            target_name = f"{TESTS_DIRECTORY / 'fixtures/resnet20.py'}:load:path={options.resnet}"
        self.dataset = registry.load_plugin("datasets", dataset_name)
        self.target = loading.load_target(target_name, self.dataset, options.device)
        self.images, self.labels = self.dataset.load("test").to(options.device).take(slice(options.samples))

    def get_time(self):
        device = self.options.device
        return time.process_time() if device.type == "cpu" else devices.get_synchronized_time(device)

    def measure(self, spec, norm, start=0):
        """Return a row of distance, seconds and passes for each image from `start`. The costs are the means."""
        device, eps = self.options.device, self.dataset.eps[norm]
        batch = Batch(self.images[start:], self.labels[start:], eps=eps, norm=norm, dataset=self.dataset)
        attack, counter = load_attack(spec)[1].resolve(self.dataset, norm, eps), QueryCounter(device)
        model = counter.wrap_model(acceleration.get_search_model(self.target))
        start_time = self.get_time()
        with use_seed(device, 0), devices.use_full_precision(device):
            candidates = attack.run(model, batch)
        costs = (self.get_time() - start_time) / len(batch), int(counter.passes.sum()) / len(batch)
        distances = scoring.score_images(self.target.model, batch, candidates, minimizes=True)["distance"]
        distances[scoring.predict_classes(self.target.model, batch.images) != batch.labels] = 0
        return [(distance, *costs) for distance in distances.tolist()]

    def measure_cached(self, spec, norm):
        """Like `measure`, but reuse the rows in the cache, and add the new ones to it."""
        name = f"{self.options.device.type} {self.model_name} {norm} {spec}".translate(str.maketrans("/: ", "--_"))
        path = self.options.cache / f"{name}.json"
        rows = json.loads(path.read_text()) if path.exists() else []
        if len(rows) < len(self.labels) and not self.options.cached_only:
            rows += self.measure(spec, norm, len(rows))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(rows))
        return rows[: len(self.labels)]

    def print_comparison(self, norm):
        print(f"{self.model_name}, {norm}, {len(self.labels)} images: median, success, passes and ms per image")
        for spec in (*NATIVE_ATTACKS, *PEERS[norm]):
            if not any(fnmatch(spec, pattern) for pattern in self.options.attacks):
                continue
            rows = self.measure(spec, norm) if spec in NATIVE_ATTACKS else self.measure_cached(spec, norm)
            if len(rows) == len(self.labels):
                distances, seconds, passes = torch.tensor(rows).T
                median = distances.quantile(0.5).nan_to_num(torch.inf, torch.inf)
                success = distances.isfinite().float().mean()
                print(
                    f"  {spec:66}{median:9.4g}{success:6.0%}{passes.mean():6.0f}{1000 * seconds.mean():9.1f}",
                    flush=True,
                )


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--norms", nargs="+", choices=NORMS, default=NORMS)
    parser.add_argument("--attacks", nargs="+", default=["*"], help="glob patterns of the specs to include")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--device", type=devices.select_device, default="auto")
    parser.add_argument("--resnet", type=Path, default=RESNET_PATH, help="the ResNet-20's checkpoint")
    parser.add_argument("--cache", type=Path, default=Path("build/min-norm-peers"), help="the peers' results")
    parser.add_argument("--cached-only", action="store_true", help="omit the peers whose results are not cached")
    return parser


if __name__ == "__main__":
    options = build_parser().parse_args()
    for model_name in options.models:
        benchmark = Benchmark(model_name, options)
        for norm in options.norms:
            benchmark.print_comparison(norm)
