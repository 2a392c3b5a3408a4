"""Time every command and the Python API on small and large inputs, with the peak memory of each.

python tests/speed/commands.py      needs both data sets in BENCH_DATA, and Linux
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.storage import records

SAMPLE_COUNTS = (10, 1000, 10_000)
STORED_RUN_COUNT = 5000


def measure_process(*arguments):
    """Run Python with `arguments`, and return its wall time and peak memory as text."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        stderr = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(stderr.decode())
    return f"{time.perf_counter() - start:6.1f} s {usage.ru_maxrss // 1024:5} MB"


def measure_command(line):
    return measure_process("-m", "bench", *line.split())


def read_record(output_directory):
    return json.loads(next(Path(output_directory).glob("runs/*/record.json")).read_text())


def measure_commands(sample_count):
    run = f"run --attack fgsm --dataset cifar10 --samples {sample_count} --out {sample_count}"
    yield "run", measure_command(run)
    yield "run, again", measure_command(run)
    yield (
        "bench.run",
        measure_process("-c", f"import bench; bench.run('fgsm', 'cifar10', samples={sample_count}, out='api')"),
    )
    for name in ("show", "verify", "export"):
        yield name, measure_command(f"{name} {read_record(str(sample_count))['run_id']} --out {sample_count}")
    yield "score", measure_command("score attack.npy --dataset cifar10 --out scored")


def write_synthetic_records(output_directory, template):
    """Write copies of the record `template` for 50 attacks, 10 epsilons and 10 seeds."""
    for index in range(STORED_RUN_COUNT):
        outcomes = np.random.default_rng(index).random(template["samples"]) < random.Random(index % 50).random()
        changes = {"attack": f"a{index % 50}", "label": f"a{index % 50}", "eps": index // 500 / 255}
        changes |= {"seed": index // 50 % 10, "outcomes": records.pack_mask(outcomes), "successes": int(outcomes.sum())}
        directory = Path(output_directory, "runs", f"r{index:011}")
        directory.mkdir(parents=True)
        (directory / "record.json").write_text(json.dumps(template | changes | {"run_id": directory.name}, indent=2))


def main():
    for line in ("--help", "list", "check fgsm"):
        print(f"{line:62}{measure_command(line)}", flush=True)
    print(f"{'fgsm on cifar10':14}", *(f"{sample_count:>17,}" for sample_count in SAMPLE_COUNTS))
    for cells in zip(*(list(measure_commands(sample_count)) for sample_count in SAMPLE_COUNTS), strict=True):
        print(f"{cells[0][0]:15}", *(measurement for _, measurement in cells), flush=True)
    for dataset, sample_count in (("cifar10", 10_000), ("mnist", 100_000)):
        line = f"run --attack adaptive-gan --dataset {dataset} --samples {sample_count}"
        print(f"{line:62}{measure_command(line)}", flush=True)
    line = "run --attack pgd --dataset mnist --samples 10000 --out long"
    print(
        f"{line:62}{measure_command(line)}, {read_record('long')['attack_seconds']:.1f} s of them in the attack",
        flush=True,
    )
    write_synthetic_records("synthetic", read_record(str(SAMPLE_COUNTS[-1])))
    for output_format in ("table", "csv"):
        print(f"{f'leaderboard of {STORED_RUN_COUNT:,} runs as {output_format}':62}", end="")
        print(measure_command(f"leaderboard --out synthetic --format {output_format}"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        main()
