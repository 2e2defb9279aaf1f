"""Failures that end a command with a message instead of a traceback."""


class CommandError(Exception):
    exit_status = 1


class UnusableInput(CommandError):
    exit_status = 2
