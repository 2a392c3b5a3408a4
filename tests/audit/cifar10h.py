"""Compare the CIFAR-10 judges' acceptance of the real test images with human agreement.

python tests/audit/cifar10h.py PATH_TO_cifar10h-counts.npy [JUDGE ...]

The counts are CIFAR-10H (Peterson, Battleday, Griffiths and Russakovsky, 2019): about 50 human labels for each test
image, in `data/cifar10h-counts.npy` of https://github.com/jcpeterson/cifar-10h. Human agreement is the fraction of an
image's annotators who chose its true label. A judge accepts an image if it predicts that label.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench import BenchError
from bench.evaluation import judging
from bench.plugins import registry
from bench.utils import devices

BIN_EDGES = (0.5, 0.8, 0.9, 0.95, 1.0)
BIN_NAMES = ("under 50%", "50 to under 80%", "80 to under 90%", "90 to under 95%", "95 to under 100%", "100%")
HIGH_AGREEMENT = 0.9
MIN_PLURALITY_ACCURACY = 0.95
"""Counts in another order than the test split's have a plurality accuracy near 0.1."""


def load_counts(path: Path, labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Load the human label counts, one row per test image.

    Raises:
        ValueError: If the shape or the order of the counts does not match `labels`.
    """
    counts: NDArray[np.int64] = np.load(path)
    expected_shape = (len(labels), int(labels.max()) + 1)
    if counts.shape != expected_shape:
        raise ValueError(f"{path} must have shape {expected_shape}, got {counts.shape}")
    if (accuracy := np.mean(counts.argmax(1) == labels)) < MIN_PLURALITY_ACCURACY:
        raise ValueError(f"{path} is not in the order of the test split: its plurality accuracy is {accuracy:.2%}")
    return counts


def compute_auroc(scores: NDArray[np.float64], is_positive: NDArray[np.bool_]) -> float:
    """Return the probability that a positive has a higher score than a negative, with ties counted as one half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not len(positives) or not len(negatives):
        return float("nan")
    ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(ranks.mean() / (2 * len(negatives)))


def format_percentage(values: NDArray[np.float64] | NDArray[np.bool_]) -> str:
    """Format the mean of `values` in percent, or return "-" if there are none."""
    return f"{100 * values.mean():.1f}" if len(values) else "-"


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    """Format a Markdown table with a text column followed by numeric columns."""
    alignment = [":--", *["--:"] * (len(headers) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, alignment, *rows))


def format_report(agreement: NDArray[np.float64], acceptance: dict[str, NDArray[np.bool_]]) -> str:
    """Format acceptance by bin of human agreement, and the summary statistics.

    Args:
        agreement: The human agreement for each image, from 0 to 1.
        acceptance: For each judge's name, a mask of the images that it accepts.
    """
    bin_indices = np.digitize(agreement, BIN_EDGES)
    bin_masks = {name: bin_indices == index for index, name in enumerate(BIN_NAMES)}
    bin_masks["all"] = np.ones(len(agreement), dtype=bool)
    bin_rows = [
        [name, f"{mask.sum():,}", *(format_percentage(is_accepted[mask]) for is_accepted in acceptance.values())]
        for name, mask in bin_masks.items()
    ]
    summary_rows = [
        [
            f"`{name}`",
            format_percentage(agreement[is_accepted]),
            format_percentage(agreement[~is_accepted]),
            f"{compute_auroc(is_accepted.astype(float), agreement >= HIGH_AGREEMENT):.3f}",
        ]
        for name, is_accepted in acceptance.items()
    ]
    bin_headers = ["Human agreement", "Images", *(f"`{name}` accepts, %" for name in acceptance)]
    summary_headers = [
        "Judge",
        "Mean agreement of accepted, %",
        "Mean agreement of rejected, %",
        f"AUROC of acceptance for agreement >= {HIGH_AGREEMENT:.0%}",
    ]
    return f"{format_table(bin_headers, bin_rows)}\n\n{format_table(summary_headers, summary_rows)}"


def main() -> None:
    """Score the test split with each judge and print the report."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", type=Path, help="the path of cifar10h-counts.npy")
    parser.add_argument("judges", nargs="*", default=["panel", "dinov2"], help="default: panel dinov2")
    arguments = parser.parse_args()
    try:
        dataset = registry.load_plugin("datasets", "cifar10")
        images, label_tensor = dataset.load("test").take(slice(None))
        labels = label_tensor.numpy()
        counts = load_counts(arguments.counts, labels)
        judges = {name: judging.load_judge(name, dataset, devices.select_device("auto")) for name in arguments.judges}
    except (BenchError, OSError, ValueError) as error:
        parser.error(str(error))
    agreement = counts[np.arange(len(labels)), labels] / counts.sum(1)
    acceptance = {name: loaded.predict_classes(images).numpy() == labels for name, loaded in judges.items() if loaded}
    print(f"The plurality human label is the true label for {np.mean(counts.argmax(1) == labels):.2%} of the images.\n")
    print(format_report(agreement, acceptance))


if __name__ == "__main__":
    main()
