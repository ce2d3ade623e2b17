"""The services that all calls share, and the table of the operations that they answer."""

import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Never

from opentelemetry.trace import Tracer

from pharia_skill.csi.document_extraction import CiteRequest
from pharia_skill.csi.skills import SkillRequest, SkillResult, User
from pharia_skill.csi.wire import dumps

from ..admission import Capacity
from ..calls.audit import AuditLog
from ..calls.call import Call
from ..calls.operation import HostOperation, Service, needs_no_grant
from ..calls.runner import FindSkill
from ..config.settings import Settings
from ..documents.service import OPERATIONS as DOCUMENTS
from ..documents.service import Documents
from ..errors import NotFound
from ..files.locating import OPERATIONS as LOCATING
from ..files.pictures import OPERATIONS as RENDERING
from ..files.readers import OPERATIONS as READING
from ..inference.service import OPERATIONS as INFERENCE
from ..inference.service import Inference
from ..outbound import OPERATIONS as HTTP
from ..outbound import Outbound
from ..store.service import OPERATIONS as STORE
from ..store.service import KeyValueStore
from ..telemetry import Metrics
from ..text.language import OPERATIONS as LANGUAGE
from ..tools.toolbox import OPERATIONS as TOOLS
from ..tools.toolbox import Toolbox
from ..tuning.serving import OPERATIONS as TUNED
from ..workers.pool import Workers


async def _no_skills(*_: object) -> Never:
    raise NotFound("There is no such skill, since no skills are served here.")


@dataclass(frozen=True)
class Services:
    settings: Settings
    inference: Inference
    documents: Documents
    tools: Toolbox
    metrics: Metrics
    tracer: Tracer
    outbound: Outbound
    store: KeyValueStore
    workers: Workers
    capacity: Capacity
    call_skill: Callable[[Call, SkillRequest], Awaitable[SkillResult]] = _no_skills
    find_skill: FindSkill = _no_skills

    @cached_property
    def audit(self) -> AuditLog:
        return AuditLog(self.settings.audit_log)


def _served_by(
    part: Callable[[Services], Service], rows: list[HostOperation[Service]]
) -> list[HostOperation[Services]]:
    """A room's rows, with handlers that are given their own part of the services."""

    def bound(row: HostOperation[Any]) -> HostOperation[Services]:
        def handler(services: Services, call: Call, request: object) -> Awaitable[Any]:
            return row.handler(part(services), call, request)

        return dataclasses.replace(row, handler=handler)

    return list(map(bound, rows))


async def _caller(services: Services, call: Call, request: object) -> str | None:
    return call.token


async def _user(services: Services, call: Call, request: object) -> User | None:
    return call.user


async def _cite(services: Services, call: Call, request: CiteRequest) -> bool:
    """Whether anyone listens. The output of a skill that another has called is not the call's."""
    if not (call.observer and call.depth == 1):
        return False
    call.observer("pages", request.pages)
    return True


_TABLE: list[HostOperation[Services]] = [
    *_served_by(lambda services: services.inference, INFERENCE),
    # These take the place of three rows above.
    *_served_by(lambda services: services.inference, TUNED),
    *_served_by(lambda services: services.workers, LANGUAGE),
    *_served_by(lambda services: services.workers, READING),
    *_served_by(lambda services: services.workers, LOCATING),
    *_served_by(lambda services: services.inference.images, RENDERING),
    *_served_by(lambda services: services.documents, DOCUMENTS),
    *_served_by(lambda services: services.tools, TOOLS),
    *_served_by(lambda services: services.outbound, HTTP),
    *_served_by(lambda services: services.store, STORE),
    HostOperation(
        "call_skill",
        lambda services, call, r: services.call_skill(call, r),
        "skills",
        needs_no_grant,
        # The one that is called runs in its caller's slot.
        in_turn=True,
        result_size=lambda result: len(dumps(result.output)),
        admin_only=True,
    ),
    HostOperation("cite", _cite, "skills", needs_no_grant, admin_only=True),
    HostOperation("caller", _caller, "skills", needs_no_grant, admin_only=True),
    HostOperation("user", _user, "skills", needs_no_grant, admin_only=True),
]

HOST_OPERATIONS = {operation.name: operation for operation in _TABLE}
# The two differ only in how the result is written.
HOST_OPERATIONS["chunk_with_offsets"] = HOST_OPERATIONS["chunk"]
