"""`ude attractors`."""

from ude.cli.arguments import ConfigPath, OutFolder, Overrides, Overwrite


def attractors(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
) -> None:
    """Solve a config's model from a grid of starts, and find its attractors and their basins."""
    from ude.api.config_attractors import write_attractors
    from ude.fitting.devices import stoppable
    from ude.runs import folder
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    with stoppable(), folder.claim_for(keys.name, out, overwrite=overwrite) as path:
        basins = write_attractors(keys, path)
    print(f"{basins}\nWrote {path / 'report.html'}")
