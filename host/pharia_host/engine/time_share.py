"""Keeps one party's prompts from slowing the replies of another to a crawl."""

from collections import Counter

from ..caller import Party

# Beside another party's replies, a prompt gets this part of a step, so that they pause briefly.
_PART = 4
# Steps stay short for so many seconds after those, or its next request would wait for a long one.
_LINGER = 2.0
_DEBT = 1.5


class TimeShare:
    """A step with a long prompt takes many times as long as one that only decodes. So after it,
    the replies of other parties get `_DEBT` times as long without that party's prompts."""

    def __init__(self) -> None:
        self._recent: dict[Party, float] = {}
        self._taken: Counter[Party] = Counter()
        self._debts: dict[Party, float] = {}

    def begin(self, streaming: set[Party]) -> None:
        """A step is planned, in which these parties have replies under way."""
        self._taken = Counter()
        self._recent |= dict.fromkeys(streaming, _LINGER)
        self._debts = {party: debt for party, debt in self._debts.items() if streaming - {party}}

    def allowance(self, party: Party, step_tokens: int) -> int:
        """How many more tokens of the party's prompts the step may take."""
        if not self._recent.keys() - {party}:
            return step_tokens
        return 0 if party in self._debts else max(1, step_tokens // _PART) - self._taken[party]

    def take(self, party: Party, tokens: int) -> None:
        self._taken[party] += tokens

    def charge(self, seconds: float) -> None:
        """The step took this long."""
        self._recent, self._debts = _less(self._recent, seconds), _less(self._debts, seconds)
        self._debts |= dict.fromkeys(self._taken, _DEBT * seconds)


def _less(times: dict[Party, float], seconds: float) -> dict[Party, float]:
    return {party: left - seconds for party, left in times.items() if left > seconds}
