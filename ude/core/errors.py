"""The exceptions and the warning that users meet."""


class UdeError(Exception):
    """Work that could not be finished. The message is written for the user."""


class InputError(UdeError, ValueError):
    """Bad input. The message names the place, the cause and the fix."""


class UdeWarning(UserWarning):
    """A result that stands, with something about it that the user should know."""
