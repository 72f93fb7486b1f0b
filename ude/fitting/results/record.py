"""What a fit leaves behind."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from ude.fitting.problem.parameter_layout import Layout, Slot
from ude.fitting.problem.task import Task
from ude.fitting.results.covariance import Covariance
from ude.optim.monitor import Progress, finite

MOST_COLUMNS = 8
"""That have an error each. More are the points of a field, which share their unit."""


class Score(NamedTuple):
    """Errors of one free run. There are none if a trajectory failed: the rest would flatter."""

    squares: float | None
    points: int
    """With `squares`, of the trajectories that were solved."""
    failed: int
    columns: dict[str, float | None] | None = None
    """Each column's RMSE."""

    @property
    def sse(self) -> float | None:
        return None if self.failed else self.squares

    @property
    def rmse(self) -> float | None:
        return None if self.sse is None else math.sqrt(self.sse / self.points)

    @property
    def error(self) -> float:
        return math.inf if self.rmse is None else self.rmse

    @property
    def rank(self) -> tuple[int, float]:
        return self.failed, self.error


_UNSCORED = Score(None, 0, 0)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Fit:
    task: Task
    """The system, its scales and its solver, without any data."""
    values: np.ndarray
    """Every unknown in its own units, in the order of the task's layout."""
    weight: np.ndarray
    """One over each column's noise or, where the model gives that, over a factor on it."""
    pool: np.ndarray
    """As `Setting.pool`."""
    lowest: np.ndarray
    """Each column's least observation; infinite if it is censored from below."""
    ids: tuple[str, ...]
    inputs: tuple[str, ...]
    args: PyTree = None
    """The `args` that were given, with one row for each trajectory."""
    posterior: Covariance | None = None
    limits: np.ndarray | None = None
    """The 95 % interval of each of `values`, `(2, size)`; NaN where there is none."""
    pool_limits: np.ndarray | None = None
    """The same for the population, `(2, own, own)`: sds on the diagonal, and correlations."""
    optima: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))
    """Other `values` that fit about as well."""
    overdispersed: list[bool] = dataclasses.field(default_factory=list)
    """For each column, whether it varies more than the model of its noise allows."""
    optima_posteriors: list[Covariance] = dataclasses.field(default_factory=list)
    optima_layouts: list[Layout | None] = dataclasses.field(default_factory=list)
    """Of those whose networks have other simple terms."""
    optima_losses: list[float] = dataclasses.field(default_factory=list)
    log_likelihood: float | None = None
    """Under observation models, or with a population's values integrated out."""
    chosen_solver: tuple[Any, int | None] = (None, None)
    """The method and the step limit that the user asked for."""

    loss: str = "scaled"
    seed: int = 0
    weight_decay: float | None = None
    freedom: float | None = None
    """How many of the unknowns the data, and not a penalty, has set."""
    train: Score = _UNSCORED
    test: Score | None = None
    baselines: dict[str, Score] = dataclasses.field(default_factory=dict)
    held_out: dict[str, Score] = dataclasses.field(default_factory=dict)
    has_physics: bool = True
    """Whether any state moves without the networks. If none does, that baseline says nothing."""
    notes: list[str] = dataclasses.field(default_factory=list)
    history: list[Progress] = dataclasses.field(default_factory=list)
    engine: str = ""
    reason: str = ""
    method: str = ""
    device: str = "cpu"
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    stopped: bool = False
    interrupted: bool = False
    """Whether Ctrl-C stopped it, in this process."""

    def add_notes(self, notes: Iterable[str]) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    @property
    def states(self) -> tuple[str, ...]:
        return self.task.layout.system.plan.states

    @property
    def columns(self) -> tuple[str, ...]:
        return self.task.layout.system.plan.columns

    @property
    def z(self) -> np.ndarray:
        return self.task.layout.from_values(self.values)

    @property
    def model(self) -> Any:
        """With plain arrays. A per-trajectory value has a leading axis of trajectories."""
        layout = self.task.layout
        arrays = {slot.leaf: self.array(slot, self.values) for slot in layout.slots}
        return layout.fill(arrays).model

    @property
    def parameters(self) -> dict[str, Any]:
        return self._by_name(self.values, "parameter")

    @property
    def initial(self) -> dict[str, Any]:
        return self._by_name(self.values, "initial")

    @property
    def intervals(self) -> dict[str, Any]:
        if self.limits is None:
            return {}
        return self._by_name(self.limits.T, "initial") | self._by_name(self.limits.T, "parameter")

    def modes(self) -> list["Fit"]:
        """This fit, and then as it would be at each other optimum."""
        each = zip(self.optima, self.optima_posteriors, self.optima_layouts, strict=False)
        others = (
            dataclasses.replace(
                self, values=x, posterior=c, task=self.task.but(layout=layout or self.task.layout)
            )
            for x, c, layout in each
        )
        return [self, *others]

    def beside(self, rows: np.ndarray) -> np.ndarray:
        """The coordinates for these training trajectories. One at -1 has the typical values."""
        layout, z = self.task.layout, self.z
        own = z[layout.shared :].reshape(len(self.ids) + 1, layout.per_trajectory)[rows + 1]
        return np.r_[z[: layout.head], own.ravel()]

    @property
    def population_covariance(self) -> np.ndarray:
        """Of the per-trajectory coordinates; 0 where they are not pooled."""
        return np.linalg.pinv(self.pool, rcond=0, hermitian=True) if self.pool.any() else self.pool

    @property
    def population(self) -> dict[str, dict[str, Any]]:
        """Each pooled unknown's typical value and sd: of its log, if its bounds fix its sign."""
        layout, found, covariance = self.task.layout, {}, self.population_covariance
        slope, spread = layout.slopes(self.z), np.sqrt(covariance.diagonal())
        limits = np.full((2, *self.pool.shape), np.nan)
        limits = limits if self.pool_limits is None else self.pool_limits
        marked = [(n, i - layout.shared) for n, s, i in self.named() if s.correlated]
        for name, slot, index in (each for each in self.named() if each[1].pool):
            own, unit = index - layout.shared, np.where(slot.signed, 1.0, slope[index])
            scatter = np.std(self.z[self.own_places(index)], axis=0, ddof=len(self.ids) > 1)
            found[name] = {
                "typical": _plain(self.values[index]),
                "sd": _plain(spread[own] * unit),
                "interval": None if self.limits is None else _pairs(self.limits.T[index]),
                "sd_interval": _pairs(limits.T[own, own] * unit[..., None]),
                "shrinkage": _plain(1 - scatter / (spread[own] + 1e-300)),
            }
            for other, k in marked if slot.correlated else ():
                if other != name or slot.shape:
                    pair = own.reshape(own.shape + (1,) * k.ndim), k
                    found[name].setdefault("correlations", {})[other] = {
                        "estimate": _plain(
                            covariance[pair] / (spread[pair[0]] * spread[k] + 1e-300)
                        ),
                        "interval": _pairs(
                            np.where((pair[0] == k)[..., None], 1.0, limits.T[pair])
                        ),
                    }
        return found

    @property
    def noise(self) -> dict[str, float | None]:
        """Each column's noise level, if it has one: in logs under a logarithmic loss."""
        if self.task.loss.noise:
            return {name: each["sd"] for name, each in self.observations.items() if "sd" in each}
        if self.loss == "custom" or self.task.loss.is_tempered:
            return {}
        if self.train.points - (self.freedom or 0) < 0.5:
            return dict.fromkeys(self.columns)
        return {name: finite(1 / w) for name, w in zip(self.columns, self.weight, strict=True)}

    @property
    def observations(self) -> dict[str, dict[str, Any]]:
        """Each column's distribution, with the sd or size that was estimated unasked."""
        layout, found = self.task.layout, {}
        spreads = {slot.name: slot.start for slot in layout.slots if slot.role == "noise"}
        for name, each in zip(self.columns, self.task.loss.noise, strict=False):
            found[name] = {"distribution": each.distribution}
            if name in spreads:
                found[name][each.family.spread] = _plain(self.values[spreads[name]])
                known = self.limits is not None
                found[name]["interval"] = _pairs(self.limits.T[spreads[name]]) if known else None  # pyright: ignore[reportOptionalMemberAccess]
        return found

    @property
    def other_optima(self) -> list[dict[str, Any]]:
        return [
            {
                "parameters": self._by_name(values, "parameter"),
                "initial": self._by_name(values, "initial"),
                "log_likelihood_below": loss,
            }
            for values, loss in zip(self.optima, self.optima_losses, strict=True)
        ]

    def array(self, slot: Slot, values: np.ndarray) -> np.ndarray:
        if not slot.per_trajectory:
            return values[slot.span].reshape(slot.shape)
        index = np.arange(slot.span.start, slot.span.stop).reshape(slot.shape)
        return values[self.own_places(index)]

    def own_places(self, index: np.ndarray) -> np.ndarray:
        """Where each trajectory keeps the values whose typical ones are at `index`."""
        return np.add.outer(
            self.task.layout.per_trajectory * np.arange(1, len(self.ids) + 1), index
        )

    def named(self) -> list[tuple[str, Slot, np.ndarray]]:
        """Each physical unknown's name, slot and places in the head. Initial values go by state."""
        found, states = [], self.task.layout.initial_states()
        for slot in self.task.layout.slots:
            index = np.arange(slot.span.start, slot.span.stop)
            if slot.role == "initial":
                found += [(self.states[states[k]], slot, np.array(k)) for k in index]
            elif slot.role == "parameter":
                found.append((slot.name, slot, index.reshape(slot.shape)))
        return found

    def _by_name(self, values: np.ndarray, role: str) -> dict[str, Any]:
        plain, found = _plain if values.ndim == 1 else _pairs, {}
        for name, slot, index in self.named():
            if slot.role == role and slot.per_trajectory:
                each = zip(self.ids, values[self.own_places(index)], strict=True)
                found[name] = {key: plain(value) for key, value in each}
            elif slot.role == role:
                found[name] = plain(values[index])
        return found


def _plain(array: np.ndarray) -> Any:
    return [_plain(part) for part in array] if np.ndim(array) else finite(float(array))


def _pairs(array: np.ndarray) -> Any:
    if array.ndim > 1:
        return [_pairs(part) for part in array]
    return array.tolist() if np.isfinite(array).all() else None
