"""Compare backends on the same attacks: the success rate, and for CW the median distance at equal passes.

python tests/audit/backends.py [--samples N] [--out DIR]      needs the `torchattacks` extra
"""

import argparse

import bench

FOOLBOX_CW_SETTINGS = {"mnist": "steps=50,searches=6,rate=1,c=1", "cifar10": "steps=50,searches=6,rate=0.03,c=1"}
"""The best of a few settings with the native attack's 300 gradients."""
COLUMNS = ["target", "attack", "success_rate", "median_distance", "backward_passes", "attack_seconds"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--out", default="results")
    options = parser.parse_args()
    for dataset, target in (("mnist", "trades"), ("cifar10", "robust")):
        attacks = [f"{backend}{name}" for name in ("fgsm", "pgd") for backend in ("", "foolbox/", "torchattacks/")]
        rows = bench.run(
            [*attacks, "cw", f"foolbox/cw:{FOOLBOX_CW_SETTINGS[dataset]}"], dataset, target, **vars(options)
        )
        print(rows[COLUMNS].to_string())
