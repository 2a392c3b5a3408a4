"""Check a target for gradient masking: exit with status 1 if Square is much stronger than PGD with restarts.

python tests/audit/square.py mnist|cifar10 [--samples N] [--queries N]      needs the `torchattacks` extra
"""

import argparse
import tempfile
from dataclasses import dataclass

import torchattacks

import bench

MAX_SUCCESS_GAP = 5
"""The percentage points by which the success rate of Square may exceed that of PGD."""


@dataclass(frozen=True)
class Square(bench.Attack):
    backend = "torchattacks"
    access = "scores"
    threats = ("linf",)
    goals = ("untargeted",)

    queries: int = 5000

    def run(self, model, batch):
        return torchattacks.Square(model, eps=batch.eps, n_queries=self.queries, seed=0)(batch.images, batch.labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--target", default="robust")
    parser.add_argument("--samples", type=int, default=250)
    parser.add_argument("--queries", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_directory:
        attacks = ["fgsm", "pgd", "pgd:restarts=10", Square(options.queries)]
        rows = bench.run(attacks, options.dataset, options.target, samples=options.samples, out=output_directory)
    print(rows.assign(accuracy=100 - rows.success_rate)[["label", "accuracy", "attack_seconds"]].to_string(index=False))
    *_, pgd_rate, square_rate = rows.success_rate
    raise SystemExit(square_rate - pgd_rate > MAX_SUCCESS_GAP)
