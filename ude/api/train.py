"""`train`: from a config to a result."""

import os
from collections.abc import Sequence
from pathlib import Path

from ude.api.jobs import Watch, read_job
from ude.api.result import Result
from ude.api.training import fit_into, open_checkpoint, reopen
from ude.core.errors import InputError
from ude.runs import folder, opening
from ude.runs.config import read_config


def train(
    config: "str | os.PathLike[str]",
    overrides: Sequence[str] = (),
    *,
    out: "str | os.PathLike[str] | None" = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: Watch | None = None,
) -> Result:
    """Fit the model of a YAML config to its data, or fit a PEtab problem.

    Args:
        overrides: Changes to the config, each written as "key.path=value".
        out: A run folder to write. It holds a checkpoint until the fit has ended.
        overwrite: Whether to replace a run that `out` already holds.
        resume: Whether to go on from the checkpoint in `out`. An empty folder is begun, and a run
            that has ended is opened.
        progress: As in `fit`.
    """
    keys = read_config(config, overrides)
    if not out:
        if resume:
            raise InputError("resume=True needs out=, to say which run goes on.")
        return read_job(keys).fit(progress)
    with folder.claim(Path(out), overwrite=overwrite, resume=resume) as path:
        if resume:
            opening.check_code_is_given(keys, path)
        job = read_job(keys)
        checkpoint = open_checkpoint(job, path, resume)
        return reopen(job, path) if checkpoint is None else fit_into(job, checkpoint, progress)
