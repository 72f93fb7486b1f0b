"""Measures the peak memory of reading and of training on a long, very ragged table.

    python scripts/table_memory.py [--rows 100000 1000000 10000000] [--network]

There is one trajectory for each 100 rows, and the k-th longest has a length in proportion to 1/k.
Each figure comes from a process of its own. Training is `ude train`, run folder included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

RATE, CAPACITY = 0.8, 10.0
CONFIG = """\
model:
  parameters: {r: {guess: 0.5, min: 0}, K: {guess: 7, min: 0}}
  states: {x: data}
  equations: {x: r*x*(1 - x/K)}
data: {path: table.csv, id: id}
"""
NETWORK = ["model.networks.U={}", "model.equations.x=r*x + U(x)", "model.parameters={r: 0.8}"]
READ = "import sys, ude; ude.read_data(sys.argv[1], id='id')"


def write_table(path: Path, rows: int) -> np.ndarray:
    """Noisy logistic growth. Returns each trajectory's length."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, rows // 100 + 1)
    lengths = (rows * shares / shares.sum()).astype(int)
    lengths[0] += rows - lengths.sum()
    lengths = rng.permutation(lengths)
    with path.open("w") as file:
        for ids in np.array_split(np.arange(len(lengths)), 100):
            t = np.concatenate([np.linspace(0, 10, n) for n in lengths[ids]])
            x0 = np.repeat(rng.uniform(0.5, 2, len(ids)), lengths[ids])
            x = CAPACITY / (1 + (CAPACITY / x0 - 1) * np.exp(-RATE * t))
            x += 0.05 * rng.normal(size=len(t)) * (t > 0)
            part = pd.DataFrame({"id": np.repeat(ids, lengths[ids]), "t": t, "x": x})
            part.to_csv(file, index=False, header=not file.tell(), float_format="%.8g")
    return lengths


def measure(*arguments: str) -> str:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed.")
    return f"{usage.ru_maxrss / 1024:,.0f} MB in {usage.ru_utime + usage.ru_stime:.0f} CPU s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**5, 10**6, 10**7])
    parser.add_argument("--network", action="store_true", help="learn the crowding term")
    parser.add_argument("--seconds", default="120", help="the most that a fit may take")
    options = parser.parse_args()
    train = str(Path(__file__).parents[1] / "train.py")
    overrides = [f"fit.seconds={options.seconds}", *(NETWORK if options.network else [])]
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as name:
            table, config, run = (Path(name) / part for part in ("table.csv", "c.yaml", "run"))
            lengths = write_table(table, rows)
            config.write_text(CONFIG)
            print(f"{rows:,} rows, in trajectories of {lengths.min()} to {lengths.max():,}")
            print("  read:", measure("-c", READ, str(table)), flush=True)
            print("  train:", measure(train, str(config), *overrides, "--out", str(run)))
            summary = json.loads((run / "summary.json").read_text())
            print(f"  {summary['parameters']}, rmse {summary['train']['rmse']:.4f}", flush=True)


if __name__ == "__main__":
    main()
