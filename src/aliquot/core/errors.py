"""The failures that users see. Each message names the cause and the fix."""


class AliquotError(Exception):
    """Something went wrong that the input did not cause. Commands exit with status 1."""

    exit_status = 1


class InputError(AliquotError):
    """The user's input is wrong, so trying again cannot help. Commands exit with status 2."""

    exit_status = 2
