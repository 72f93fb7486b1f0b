"""`ude train`."""

from ude.cli.arguments import ConfigPath, OutFolder, Overrides, Overwrite
from ude.cli.progress import Watcher
from ude.core.errors import UdeError


def train(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a config's model to its data, or a PEtab problem, and write a run folder."""
    from ude.api.train import fitter, write_run
    from ude.runs import folder
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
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
