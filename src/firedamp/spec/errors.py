"""The one error that a user can mend."""


class InputError(Exception):
    """Bad usage or input. The message names the cause, holds no secret, and is all that is shown."""
