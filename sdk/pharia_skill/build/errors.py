"""The failure of a build."""


class BuildError(Exception):
    """The message names the cause. `details` is a traceback or a tool's output, if there is one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details
