"""The wall time of whole `ude train` commands: from an empty cache, then with other data."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from .compare import Row

ROOT = Path(__file__).parents[2]
EXAMPLES = {"lotka_volterra": "hare_lynx", "pendulum": "pendulum", "hare_lynx": "hare_lynx"}
"""Each config, and its table."""


def _train(checkout: Path, example: str, table: pd.DataFrame, folder: Path) -> float:
    table.to_csv(folder / "table.csv", index=False)
    config = ROOT / "configs" / f"{example}.yaml"
    command = [sys.executable, checkout / "train.py", config, f"data.path={folder / 'table.csv'}"]
    env = os.environ | {"UDE_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(checkout)}
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
    return time.perf_counter() - began


def _in_turn(checkout: Path, example: str) -> dict[str, float]:
    table = pd.read_csv(ROOT / "configs" / "data" / f"{EXAMPLES[example]}.csv")
    other = table.assign(**{name: 1.1 * table[name] for name in table.columns[1:]})
    tables = {"cold": table, "other values": other, "other length": other[:-2]}
    with tempfile.TemporaryDirectory() as folder:
        return {k: _train(checkout, example, each, Path(folder)) for k, each in tables.items()}


def commands(other: Path | None, repeats: int = 3) -> Iterator[Row]:
    """`other` is a second checkout. The ratios are then to its time from an empty cache."""
    checkouts = [ROOT] if other is None else [other.resolve(), ROOT]
    for example in EXAMPLES:
        rounds = [[_in_turn(each, example) for each in checkouts] for _ in range(repeats)]
        base = statistics.median(each[0]["cold"] for each in rounds)
        for checkout, times in zip(checkouts, zip(*rounds, strict=True), strict=True):
            for state in times[0]:
                seconds = statistics.median(each[state] for each in times)
                route = f"{'this checkout' if checkout == ROOT else 'the other'}, {state}"
                yield {"case": example, "route": route, "seconds": seconds, "ratio": seconds / base}
