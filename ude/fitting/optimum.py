"""Where a stage of a fit ended."""

from typing import NamedTuple

import numpy as np

from ude.fitting.context import Context
from ude.fitting.objective import Objective
from ude.fitting.penalty import Setting


class Optimum(NamedTuple):
    context: Context
    objective: Objective
    z: np.ndarray
    """It ends with the nodes if the objective has them."""
    setting: Setting

    @property
    def unknowns(self) -> np.ndarray:
        return self.z[: self.context.task.size]
