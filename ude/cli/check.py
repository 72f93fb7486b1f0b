"""`ude check`."""

from ude.cli.arguments import ConfigPath, Overrides


def check(config: ConfigPath, overrides: Overrides = None) -> None:
    """Read a config and its data, solve at the guesses, and say which engine runs."""
    from ude.api.check import describe
    from ude.runs.config import read_config

    for line in describe(read_config(config, overrides or ())):
        print(line, flush=True)
