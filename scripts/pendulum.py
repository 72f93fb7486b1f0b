"""Makes the data of example:pendulum, and draws the README's picture from a fit to it.

python scripts/pendulum.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import ude

ROOT = Path(__file__).parents[1]
LENGTH, DRAG, RELEASE, NOISE = 0.75, 0.08, 2.0, 0.03


def table() -> pd.DataFrame:
    def swing(t: float, y: np.ndarray) -> tuple[float, float]:
        return y[1], -9.81 / LENGTH * np.sin(y[0]) - DRAG * y[1] * abs(y[1])

    ts = np.linspace(0, 15, 151)
    angles = solve_ivp(swing, (0, 15), [RELEASE, 0], t_eval=ts, rtol=1e-10, atol=1e-12).y[0]
    angles += np.random.default_rng(0).normal(0, NOISE, len(ts))
    return pd.DataFrame({"time": ts, "angle": angles}).round(3)


def draw(path: Path) -> None:
    result = ude.train("example:pendulum")
    size = {"figsize": (10, 3.3), "width_ratios": (2, 1), "layout": "constrained"}
    figure, (left, right) = plt.subplots(1, 2, **size)
    ude.plot_forecast(result, left, column="angle")
    ude.plot_term(result, right)
    speeds = np.linspace(*right.get_xlim(), 200)
    right.plot(speeds, DRAG * speeds * abs(speeds), "k:", label="true law")
    right.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    table().to_csv(ROOT / "configs" / "data" / "pendulum.csv", index=False)
    draw(ROOT / "docs" / "images" / "pendulum.png")
