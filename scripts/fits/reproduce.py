"""Fits the reference problems with ude, plain diffrax + optax and SciPy, and prints a table.

    python scripts/fits/reproduce.py DATA_FOLDER [CASE ...] [--methods ude adam scipy]

docs/results.md says what the folder holds. Each row runs in a new process with an empty kernel
cache, so the time of its first fit includes all compilation. Times are CPU seconds.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cases import CASES, Bench

METHODS = {"ude": "ude", "adam": "diffrax + optax", "scipy": "SciPy"}


def measure(case: str, method: str, data: Path) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["UDE_CACHE_DIR"] = scratch
        bench = Bench(data, Path(scratch))
        if method == "ude":
            import ude.api.train  # noqa: F401  (so that the import is not timed)

            found = CASES[case][1](bench)
        else:
            import jax
            from plain_cases import PLAIN

            if case not in PLAIN[method]:
                return None
            jax.config.update("jax_enable_x64", True)
            warnings.simplefilter("ignore")
            found = PLAIN[method][case](method, bench)
    first, *later = bench.seconds
    return f"{found} | {first:.1f} | {f'{statistics.median(later):.2f}' if later else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not options.data.is_dir():
        parser.error(f"no such folder: {options.data}")
    print("| Case | Target | Method | Result | First fit, s | Later fits, s |\n" + "|---" * 6 + "|")
    for case in options.cases or CASES:
        for method in options.methods:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    row = pool.submit(measure, case, method, options.data.resolve()).result()
                except Exception as error:
                    row = f"failed: {type(error).__name__}: {str(error).splitlines()[0]} | |"
            if row is not None:
                print(f"| {case} | {CASES[case][0]} | {METHODS[method]} | {row} |", flush=True)


if __name__ == "__main__":
    main()
