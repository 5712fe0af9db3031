"""The exceptions that end a job early, each with its exit status."""


class JobError(Exception):
    """A failure that its message explains in full, so no traceback is shown."""

    exit_status = 1


class BadInput(JobError, ValueError):
    """A config, file or argument that the user has to change."""

    exit_status = 2


class Stopped(JobError):
    """The job received a stop signal. Finished work is saved, and the same command resumes from it."""

    exit_status = 75
