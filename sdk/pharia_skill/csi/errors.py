"""The failure that a skill can catch."""


class CsiError(Exception):
    """The host could not answer a CSI call. The message names the cause."""
