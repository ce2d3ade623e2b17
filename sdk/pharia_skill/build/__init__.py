"""From a skill's source to a component. The skill is imported only inside WebAssembly."""


class BuildError(Exception):
    """The message names the cause. `details` is what a tool said, `traceback` the skill's."""

    def __init__(self, message: str, details: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.details = details
        self.traceback = traceback
