"""Compare `pgd` and `square` with their peers by CPU time, which other processes barely distort.

OMP_NUM_THREADS=1 python tests/speed/cpu_time.py [BENCHMARK ...] [--samples N]      needs the `speed` extra
"""

import argparse
import time
from functools import partial

import torch
import torchattacks

from bench import Batch
from bench.attacks.pgd import PGD
from bench.attacks.square import Square
from bench.models.acceleration import accelerate_model
from bench.models.query_counter import QueryCounter
from bench.plugins import registry

SQUARE_QUERIES = 500


def measure(run, model, labels):
    """Return the CPU seconds of `run`, and the success rate of the images that it returns."""
    torch.manual_seed(0)
    start = time.process_time()
    images = run()
    return time.process_time() - start, 100 * float((model(images).argmax(1) != labels).float().mean())


def compare(title, model, batch, attack, peer, repeat_count=2):
    """Print the best of `repeat_count` alternating runs of `attack` and of `peer`, a function of images and labels."""
    search_model = accelerate_model(title, model, batch.images[:2], model(batch.images[:2]))
    counted_model = QueryCounter(batch.images.device).wrap_model(search_model)
    runs = partial(attack.run, counted_model, batch), partial(peer, batch.images, batch.labels)
    results = [measure(run, model, batch.labels) for run in runs * repeat_count]
    native_result, peer_result = min(results[::2]), min(results[1::2])
    native, other = (f"{seconds:.2f} s ({success:.1f}%)" for seconds, success in (native_result, peer_result))
    print(f"{title}, {len(batch)} images: {native}, peer {other}, {peer_result[0] / native_result[0]:.2f}x", flush=True)


def iterate_robust_targets(samples):
    for name in ("mnist", "cifar10"):
        dataset = registry.load_plugin("datasets", name)
        model = registry.load_plugin("targets", "robust", name)().eval().requires_grad_(False)
        yield dataset, model, Batch(*dataset.load("test").take(slice(samples)), eps=dataset.eps["linf"])


def compare_pgd(samples):
    for dataset, model, batch in iterate_robust_targets(samples or 128):
        attack = PGD().resolve(dataset, "linf", batch.eps)
        peer = torchattacks.PGD(model, batch.eps, attack.step_size, attack.steps)
        compare(f"PGD-{attack.steps} on {dataset.name}", model, batch, attack, peer)


def compare_square(samples):
    for dataset, model, batch in iterate_robust_targets(samples or 48):
        peer = torchattacks.Square(model, eps=batch.eps, n_queries=SQUARE_QUERIES)
        compare(f"Square on {dataset.name}", model, batch, Square(SQUARE_QUERIES), peer)


BENCHMARKS = {"pgd": compare_pgd, "square": compare_square}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=list(BENCHMARKS))
    parser.add_argument("--samples", type=int, help="by default 128 for pgd and 48 for square")
    options = parser.parse_args()
    for name in options.benchmarks or BENCHMARKS:
        BENCHMARKS[name](options.samples)
