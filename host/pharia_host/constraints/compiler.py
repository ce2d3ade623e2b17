"""Compiles and checks for the server: on a thread what is known to be cheap, else in a worker.

What takes less time than the way to a thread is done on the spot.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from pharia_skill.csi.inference import (
    ChatParams,
    ChatRequest,
    CompletionParams,
    CompletionRequest,
    Message,
    Role,
)

from ..caller import Caller
from ..config.limits import Limits
from ..errors import InvalidRequest
from ..workers.pool import Workers
from .contract import Contract, Recipes, first_fault, recipes_of
from .json.schema import Schema
from .recipe import Constraint, Recipe, build_all, cached, has_small_constraints, remember
from .written.loosening import loosened
from .written.source import Convention, Source

Given = TypeVar("Given")
Result = TypeVar("Result")

# What one request may cost the server's own process: parts of schemas, and characters of a reply.
_MOST_PARTS = 2_000
_LONGEST_REPLY = 64 << 10
_SHORT_REPLY = 2 << 10
_DIGIT = re.compile("[0-9]")


@dataclass(frozen=True)
class Compiler:
    """Without `workers`, as in a benchmark of one part, nothing has a budget."""

    limits: Limits
    workers: Workers | None

    async def contract(
        self, params: ChatParams | CompletionParams, sources: Sequence[str], caller: Caller
    ) -> Contract:
        """Raises `InvalidRequest` for a constraint that no reply could be held to."""
        if not (params.response_format or (isinstance(params, ChatParams) and params.tools)):
            return Contract()
        if has_small_constraints(params):
            recipes = recipes_of(params, self.limits, ())
            known = {each: cached(each) for each in recipes.values() if each.sources is None}
            if all(map(known.get, recipes.values())):
                return Contract.assemble(params, recipes, known.__getitem__)
        recipes, ready, costly = await asyncio.to_thread(self._begin, params, sources)
        if costly:
            what = costly[0].what if len({r.what for r in costly}) == 1 else "The schemas"
            built = await self._run(f"Compiling t{what[1:]}", build_all, costly, caller)
            ready |= {r: remember(r, one) for r, one in zip(costly, built, strict=True)}
        return Contract.assemble(params, recipes, ready.__getitem__)

    async def loosened(
        self, contract: Contract, request: ChatRequest | CompletionRequest, *, quoted: bool = False
    ) -> Contract:
        """It lets a model copy the request's amounts and dates. With `quoted`, into strings too."""
        if not contract.binds and request.params.locale is None:
            return contract
        return await asyncio.to_thread(loosened_for, contract, request, quoted=quoted)

    async def fault(
        self, contract: Contract, reply: Message, caller: Caller, *, finished: bool
    ) -> str | None:
        """What is wrong with a reply, if anything."""
        claims = contract.claims(reply, finished=finished)
        if (breach := contract.breach(reply, finished=finished)) or not claims:
            return breach
        length = sum(len(claim.text) for claim in claims)
        if length <= _LONGEST_REPLY and all(claim.check.is_cheap for claim in claims):
            if length <= _SHORT_REPLY and not any(r.sources for r in contract.recipes.values()):
                return first_fault(claims)
            return await asyncio.to_thread(first_fault, claims)
        what = "Checking the reply against its constraint"
        return await self._run(what, first_fault, claims, caller)

    async def tightened(self, contract: Contract, reply: Message, caller: Caller) -> Contract:
        """One whose grammar rules out the faults of `reply`, or `contract` if there is none."""
        for tool, _, text in contract.claims(reply, finished=True):
            loose = contract.answer if tool is None else contract.tools[tool]
            if not isinstance(loose, Schema) or not loose.can_tighten:
                continue
            recipe = replace(contract.recipes[tool], failed=(*contract.recipes[tool].failed, text))
            # What several conditions demand may not be possible all at once.
            with suppress(InvalidRequest):
                tight = await self._run("Compiling the schema", Recipe.build, recipe, caller)
                if isinstance(tight, Schema) and contract.source:
                    quoted = tool is None and contract.source.has_amounts_to_copy
                    tight = await asyncio.to_thread(loosened, tight, contract.source, quoted=quoted)
                if isinstance(tight, Schema) and tight.grammar != loose.grammar:
                    contract = replace(contract, recipes={**contract.recipes, tool: recipe})
                    if tool is None:
                        contract = replace(contract, answer=tight)
                    else:
                        contract = replace(contract, tools={**contract.tools, tool: tight})
        return contract

    def _begin(
        self, params: ChatParams | CompletionParams, sources: Sequence[str]
    ) -> tuple[Recipes, dict[Recipe, Constraint | None], list[Recipe]]:
        """The request's recipes, what is cached or cheap of them, and the rest."""
        recipes = recipes_of(params, self.limits, sources)
        ready: dict[Recipe, Constraint | None] = {}
        costly: list[Recipe] = []
        room = _MOST_PARTS
        for stage in dict.fromkeys(stage for recipe in recipes.values() for stage in recipe.stages):
            if known := cached(stage):
                ready[stage] = known
            elif not costly and (size := stage.plain_size()) and size <= room:
                ready[stage], room = remember(stage, stage.build()), room - size
            else:
                costly.append(stage)
        return recipes, ready, costly

    async def _run(
        self, what: str, function: Callable[[Given], Result], given: Given, caller: Caller
    ) -> Result:
        if self.workers is None:
            return await asyncio.to_thread(function, given)
        return await self.workers.run(
            what, function, given, caller=caller, time_limit="constraint_time"
        )


def loosened_for(
    contract: Contract, request: ChatRequest | CompletionRequest, *, quoted: bool = False
) -> Contract:
    """`Compiler.loosened`, for a thread. It blocks."""
    locale, given = request.params.locale, None
    if isinstance(request, ChatRequest):
        given = request.params.sources
        said = (m.content for m in request.messages if m.content and m.role != Role.Assistant)
        texts = list(said) if given is None else given
    else:
        texts = [request.prompt]
    if locale is not None:
        Convention.of(locale)
    if not contract.binds or not any(map(_DIGIT.search, texts)):
        return contract
    source = partial(Source, texts, locale, one_document=given is not None)
    return contract.loosened(source, quoted=quoted)
