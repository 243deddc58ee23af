"""Failures that a user can expect. The commands print them without a traceback."""


class HopmillError(Exception):
    """The message gives the cause and what to do next."""

    exit_status = 1


class InputError(HopmillError):
    """Bad usage, settings or input files."""

    exit_status = 2
