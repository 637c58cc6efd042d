"""The errors that a user is expected to meet."""


class UserError(Exception):
    """Something that the user can put right. The command line prints its message and no traceback."""


class Paused(Exception):
    """The run has saved and stopped before its end."""


class ServiceUnavailableError(UserError):
    """A server that the run depends on is unavailable. Training saves and pauses, and the same command resumes it."""
