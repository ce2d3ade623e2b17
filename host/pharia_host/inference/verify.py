"""No reply is passed off as finished unless it keeps its contract, whichever model wrote it."""

import secrets
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from pharia_skill.csi import CsiError
from pharia_skill.csi.errors import BAD_REPLY
from pharia_skill.csi.inference import ChatEvent, FinishReason, Message
from pharia_skill.csi.inference.streams import join_message

from ..caller import Caller
from ..constraints.compiler import Compiler
from ..constraints.contract import Contract
from ..errors import Unsatisfied
from .model import Params
from .respelling import needs_respelling, respelled

MAX_ATTEMPTS = 8


class Verifier:
    """Checks the attempts at one reply. For each of `attempts`, pass its events through `check`.

    With `hold`, nothing goes out until a reply is valid, and an invalid one is sampled again.
    Without, events go out as they come, and an invalid reply ends in `Unsatisfied`.
    """

    def __init__(
        self, compiler: Compiler, contract: Contract, caller: Caller, *, hold: bool
    ) -> None:
        self._compiler, self._contract, self._caller, self._hold = compiler, contract, caller, hold
        self._fault: str | None = None
        self._last_reply: Message | None = None
        self._repeats = 0

    def attempts(self, params: Params) -> Iterator[Params]:
        """The parameters of each attempt, until one has been valid."""
        for _ in range(MAX_ATTEMPTS if self._hold else 1):
            self._repeats += 1
            yield _retry(params, self._repeats - 1) if self._repeats > 1 else params
            if not self._fault:
                return
        if not self._hold:
            raise Unsatisfied(f"The model's reply is not valid: {self._fault}.")
        raise Unsatisfied(
            f"{BAD_REPLY} no valid reply in {MAX_ATTEMPTS} attempts. In the last, "
            f"{self._fault}. Say in the prompt what is wanted, or loosen the constraint."
        )

    async def tighten(self) -> Contract | None:
        """After an invalid reply, a contract that enforces the conditions that it broke.

        Sampling again is not enough for those, as a small model breaks them time after time.
        """
        if not (self._hold and self._fault and self._last_reply):
            return None
        tighter = await self._compiler.tightened(self._contract, self._last_reply, self._caller)
        if tighter is self._contract:
            return None
        # Under another grammar, the same parameters give another reply.
        self._contract, self._repeats = tighter, self._repeats - 1
        return tighter

    def check(self, events: AsyncGenerator[ChatEvent, None]) -> AsyncGenerator[ChatEvent, None]:
        """The events of an attempt. Those of an invalid one end before their finish reason."""
        if not self._contract.binds:
            return events
        if needs_respelling(self._contract):
            events = respelled(events, self._contract)
        return self._checked(events)

    async def _checked(
        self, events: AsyncGenerator[ChatEvent, None]
    ) -> AsyncGenerator[ChatEvent, None]:
        seen: list[ChatEvent] = []
        holding = self._hold
        async with aclosing(events):
            async for event in events:
                seen.append(event)
                if isinstance(event, FinishReason):
                    self._fault = await self._fault_of(seen, event)
                    if self._fault:
                        return
                    for held in seen[:-1] if holding else ():
                        yield held
                    holding = False
                if not holding:
                    yield event

    async def _fault_of(self, events: Sequence[ChatEvent], reason: FinishReason) -> str | None:
        try:
            self._last_reply = reply = join_message(events)
        except CsiError as error:
            return f"a call is malformed ({error})"
        finished = reason in (FinishReason.STOP, FinishReason.TOOL_CALLS)
        return await self._compiler.fault(self._contract, reply, self._caller, finished=finished)


def _retry(params: Params, number: int) -> Params:
    """A request that samples is drawn again from its own distribution. A greedy one gets warmer.

    A request that gives the same reply each time also gives the same retries.
    """
    samples = params.temperature and params.top_k != 1 and params.top_p != 0
    first = secrets.randbits(31) if params.seed is None and samples else params.seed or 0
    seed = (first * 1_000_003 + number) % 2**31
    if samples:
        return replace(params, seed=seed)
    return replace(params, temperature=0.6 + 0.2 * number, top_k=None, top_p=None, seed=seed)
