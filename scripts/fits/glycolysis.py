"""The forecast error of the glycolysis model over fresh noise. docs/results.md has the method.

python scripts/fits/glycolysis.py DATA_FOLDER [--draws 20] [--discover]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import ude

COLUMNS = ["N2", "A3"]
TRUTH = {"J0": 2.5, "k1": 100, "k2": 6, "k3": 16, "k4": 100, "k6": 12, "kex": 1.8, "kappa": 13}
TRUTH |= {"K1": 0.52, "N": 1, "A": 4, "phi": 0.1}
KNOWN = ["model.networks={}", "model.parameters.k5={guess: 3.16, min: 0.1, max: 100}"]
KNOWN += ["model.equations.A3=-2*v1 + 2*v3 - k5*A3"]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--first", type=int, default=100, help="the seed of the first draw")
    parser.add_argument("--discover", action="store_true")
    parser.add_argument("--known", action="store_true", help="fit the true law, with no network")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    home, errors, held = options.data.resolve() / "glycolysis", [], []
    reference, table = pd.read_csv(home / "reference.csv"), pd.read_csv(home / "train.csv")
    clean = np.transpose([np.interp(table["t"], reference["t"], reference[c]) for c in COLUMNS])
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.first, options.first + options.draws):
            noise = 0.05 * clean.mean(axis=0) * np.random.default_rng(seed).normal(size=clean.shape)
            table[COLUMNS] = clean + noise
            table.to_csv(path := Path(scratch, "train.csv"), index=False)
            result = ude.train(home / "ude.yaml", [f"data.path={path}", *KNOWN * options.known])
            gaps = result.predict(times=reference["t"].to_numpy())[COLUMNS] - reference[COLUMNS]
            errors.append(
                (gaps.abs().mean(skipna=False) / reference[COLUMNS].mean()).mean(skipna=False)
            )
            ends = result.summary["intervals"]
            held += [ends[k][0] <= true <= ends[k][1] for k, true in TRUTH.items() if ends.get(k)]
            law = ude.discover(result)[0].text["U"] if options.discover else ""
            print(f"seed {seed}: NMAE {errors[-1]:.3f} {law}", flush=True)
    errors = np.nan_to_num(errors, nan=np.inf)
    print(
        f"Median NMAE {np.median(errors):.3f}; {np.sum(errors < 0.15)} of {len(errors)} are under "
        f"0.15. Of {len(held)} intervals, {sum(held)} hold the truth, and "
        f"{len(errors) * len(TRUTH) - len(held)} more are withheld."
    )


if __name__ == "__main__":
    main()
