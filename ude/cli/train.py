"""`ude train`."""

import contextlib
import os
import shlex
import sys
from typing import Annotated, Any

import typer

from ude.cli.cluster import join
from ude.cli.commands import ConfigPath, OutFolder, Overrides, Overwrite
from ude.cli.process import import_meanwhile
from ude.cli.progress import Deadline, Watcher
from ude.core.errors import InputError, UdeError


def train(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the run's checkpoint, if it has one.")
    ] = False,
    distributed: Annotated[
        bool,
        typer.Option(
            "--distributed", help="Make one fit with a Slurm or Open MPI job's processes."
        ),
    ] = False,
) -> None:
    """Fit a config's model to its data, or a PEtab problem, and write a run folder."""
    leads = not distributed or join() == 0
    from ude.kernel.runtime import begin_handler

    begin_handler()
    from ude.api import train as training
    from ude.api.jobs import read_job
    from ude.runs import folder, opening
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    if distributed and keys.keys.petab is not None:
        raise InputError("A PEtab problem is fitted in one process.\nRemove --distributed.")
    if resume:
        out = out or folder.to_resume(keys.name)
        if out is not None:
            opening.check_code_is_given(keys, out)
    if not leads:
        job = read_job(keys)
        # The first process reports for all.
        with (
            open(os.devnull, "w") as unseen,
            contextlib.redirect_stderr(unseen),
            Watcher() as watcher,
            Deadline(""),
        ):
            training.follow(job, watcher)
        return
    with folder.claim_for(keys.name, out, overwrite=overwrite, resume=resume) as path:
        job = read_job(keys)
        checkpoint = training.open_checkpoint(job, path, resume)
        if distributed:
            training.lead(checkpoint)
        if checkpoint is None:
            result = training.reopen(job, path)
            print(f"{result}\n\nThe fit in {path} has already ended.")
        else:
            if resume:
                start = "from its checkpoint" if checkpoint.resumed else "from the beginning"
                print(f"Fitting {path} {start}.", file=sys.stderr)
            result = _fit(job, checkpoint)
    score, whole = result.summary["train"], keys.keys.petab is not None
    if score["sse"] is None and (whole or not (score["failed"] and score["points"])):
        raise UdeError("The fitted model cannot be solved over all of the training data.")


def _fit(job: Any, checkpoint: Any) -> Any:
    from ude.api.train import fit_into

    path = checkpoint.path
    farewell = f"The fit was interrupted. It goes on with --out {shlex.quote(str(path))} --resume"
    import_meanwhile("ude.report.pages")
    with Watcher() as watcher, Deadline(farewell, checkpoint.try_to_save) as deadline:

        def writing() -> None:
            deadline.writing = True
            watcher.writing()

        result = fit_into(job, checkpoint, watcher, writing)
    print(f"{result}\n\nWrote {path / 'report.html'}")
    if watcher.interrupted and checkpoint.journal.closed:
        raise UdeError(farewell)
    return result
