"""The error that users are meant to read."""


class RareboxError(Exception):
    """A problem that the user can fix. Its message is one line: where, what, and what to do."""
