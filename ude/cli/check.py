"""`ude check`."""

from ude.cli.arguments import ConfigPath, Overrides


def check(config: ConfigPath, overrides: Overrides = None) -> None:
    """Read a config and its data, solve at the guesses, and say which engine runs."""
    from ude.api.check import describe
    from ude.fitting.devices import stoppable
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    with stoppable():
        for line in describe(keys):
            print(line, flush=True)
