"""`ude train`."""

import contextlib
import os
from typing import Annotated

import typer

from ude.cli.arguments import ConfigPath, OutFolder, Overrides, Overwrite
from ude.cli.progress import Watcher
from ude.core.errors import InputError, UdeError

_LAUNCHERS = {"ompi": "OMPI_COMM_WORLD_RANK", "slurm": "SLURM_STEP_NODELIST"}


def train(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
    distributed: Annotated[
        bool,
        typer.Option(
            "--distributed", help="Make one fit with a Slurm or Open MPI job's processes."
        ),
    ] = False,
) -> None:
    """Fit a config's model to its data, or a PEtab problem, and write a run folder."""
    leads = not distributed or _join() == 0
    from ude.api.train import fitter, write_run
    from ude.runs import folder
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    if distributed and keys.keys.petab is not None:
        raise InputError("A PEtab problem is fitted in one process.\nRemove --distributed.")
    if not leads:
        with open(os.devnull, "w") as unseen:  # the first process reports for all
            fit = fitter(keys)
            with contextlib.redirect_stderr(unseen), Watcher() as watcher:
                fit(watcher)
        return
    with folder.claim_for(keys.name, out, overwrite=overwrite) as path:
        fit = fitter(keys)
        with Watcher() as watcher:
            result = fit(watcher)
            watcher.writing()
            write_run(result, path)
    print(f"{result}\n\nWrote {path / 'report.html'}")
    if watcher.interrupted:
        raise UdeError("The fit was interrupted; the run folder holds the best one so far.")
    if result.summary["train"]["sse"] is None:
        raise UdeError("The fitted model cannot be solved over all of the training data.")


def _join() -> int:
    """This process's place in the job. It must come before any other use of JAX."""
    import jax

    launcher = next((name for name, mark in _LAUNCHERS.items() if mark in os.environ), None)
    if launcher is None:
        raise InputError("--distributed finds no job to join.\nLaunch ude with srun or mpirun.")
    try:
        jax.distributed.initialize(cluster_detection_method=launcher)
    except (KeyError, ValueError, RuntimeError) as error:
        raise UdeError(f"The job's other processes could not be joined: {error}") from None
    return jax.process_index()
