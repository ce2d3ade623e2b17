"""A fault that polling meets again and again."""

import logging

log = logging.getLogger(__package__)


class Complaint:
    """Logs a fault when it begins or changes, and not at every poll."""

    def __init__(self) -> None:
        self.message = ""

    def make(self, message: str, consequence: str = "") -> None:
        if message != self.message:
            self.message = message
            log.error("%s", f"{message} {consequence}".rstrip())

    def withdraw(self, news: str = "") -> None:
        if self.message and news:
            log.info("%s", news)
        self.message = ""
