"""Refuses a job's input before it is stored, where a plain call would refuse it at once."""

import json
from contextlib import suppress
from typing import Any

import jsonschema_rs
from cachetools import LRUCache

from ..caller import Caller
from ..calls.call import Call
from ..calls.runner import Runner
from ..calls.skill import SkillAborted, SkillMisbehaved, SkillRaised, Target
from ..workers.pool import Workers


class InputCheck:
    def __init__(self, runner: Runner, workers: Workers) -> None:
        self._runner, self._workers = runner, workers
        self._schemas: LRUCache[str, Any] = LRUCache(256)

    async def check(self, target: Target, input: bytes, call: Call) -> None:
        """A skill may take more than its schema says, such as "5" for 5, and has the last word."""
        if (schema := self._schemas.get(target.skill.digest)) is None:
            schema = {}
            # A skill that cannot describe itself may still run.
            with suppress(SkillAborted, SkillMisbehaved, SkillRaised):
                schema = (await self._runner.metadata(target, call)).input_schema or {}
                self._schemas[target.skill.digest] = schema
        caller = Caller(target.namespace, call.id, call.token)
        what, text = "Checking the input", bytes(input)
        if not await self._workers.run(what, _fits, schema, text, caller=caller, brief=True):
            await self._runner.check_input(target, input, call)


def _fits(schema: Any, text: bytes) -> bool:
    try:
        validator = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
        return validator.is_valid(json.loads(text))
    except (ValueError, jsonschema_rs.ReferencingError):
        return False
