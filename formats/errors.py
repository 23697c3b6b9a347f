"""The errors that users see. A message names the file, the cause and what to do."""


class StrataError(Exception):
    """Something failed although the input was good. The command line exits with status 1."""


class InputError(StrataError, ValueError):
    """Bad input, or a plan that cannot fit. The command line exits with status 2."""
