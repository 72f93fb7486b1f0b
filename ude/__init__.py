"""Universal differential equations in JAX. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ude.analysis.extremes import extremes
    from ude.analysis.spectra import diffusion_map, kernel_spectrum
    from ude.api.attractors import attractors
    from ude.api.compare import compare
    from ude.api.cross_validate import cross_validate
    from ude.api.discover import discover
    from ude.api.export import write_sbml
    from ude.api.fit import fit
    from ude.api.inference import profile, sample
    from ude.api.load import load
    from ude.api.plot import (
        plot_errors,
        plot_forecast,
        plot_loss,
        plot_residuals,
        plot_term,
        plot_vpc,
    )
    from ude.api.result import Result
    from ude.api.train import train
    from ude.core.delays import delay
    from ude.core.errors import InputError, UdeError, UdeWarning
    from ude.core.forcing import Doses, Event, Input
    from ude.core.solution import Solution, Status
    from ude.data.dataset import Dataset
    from ude.data.read import read_data
    from ude.fitting.problem.inverse import Problem
    from ude.formats.petab.problem import read_petab
    from ude.formats.torch.network import read_network
    from ude.models.network import Network
    from ude.models.observations import Observation
    from ude.models.parameters import Parameter
    from ude.pinn.collocate import collocate
    from ude.solving.solve import solve, solve_ensemble

# Names load on first use, so that `ude --help` does not import JAX.
_HOMES = {
    "Dataset": "data.dataset",
    "Doses": "core.forcing",
    "Event": "core.forcing",
    "Input": "core.forcing",
    "InputError": "core.errors",
    "Network": "models.network",
    "Observation": "models.observations",
    "Parameter": "models.parameters",
    "Problem": "fitting.problem.inverse",
    "Result": "api.result",
    "Solution": "core.solution",
    "Status": "core.solution",
    "UdeError": "core.errors",
    "UdeWarning": "core.errors",
    "attractors": "api.attractors",
    "collocate": "pinn.collocate",
    "compare": "api.compare",
    "cross_validate": "api.cross_validate",
    "delay": "core.delays",
    "diffusion_map": "analysis.spectra",
    "discover": "api.discover",
    "extremes": "analysis.extremes",
    "fit": "api.fit",
    "kernel_spectrum": "analysis.spectra",
    "load": "api.load",
    "plot_errors": "api.plot",
    "plot_forecast": "api.plot",
    "plot_loss": "api.plot",
    "plot_residuals": "api.plot",
    "plot_term": "api.plot",
    "plot_vpc": "api.plot",
    "profile": "api.inference",
    "read_data": "data.read",
    "read_network": "formats.torch.network",
    "read_petab": "formats.petab.problem",
    "sample": "api.inference",
    "solve": "solving.solve",
    "solve_ensemble": "solving.solve",
    "train": "api.train",
    "write_sbml": "api.export",
}

__all__ = [
    "Dataset",
    "Doses",
    "Event",
    "Input",
    "InputError",
    "Network",
    "Observation",
    "Parameter",
    "Problem",
    "Result",
    "Solution",
    "Status",
    "UdeError",
    "UdeWarning",
    "attractors",
    "collocate",
    "compare",
    "cross_validate",
    "delay",
    "diffusion_map",
    "discover",
    "extremes",
    "fit",
    "kernel_spectrum",
    "load",
    "plot_errors",
    "plot_forecast",
    "plot_loss",
    "plot_residuals",
    "plot_term",
    "plot_vpc",
    "profile",
    "read_data",
    "read_network",
    "read_petab",
    "sample",
    "solve",
    "solve_ensemble",
    "train",
    "write_sbml",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ude' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"ude.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
