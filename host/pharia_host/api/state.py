"""How a route reaches the host's parts, and what it asks of its caller."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from fastapi import Depends, Request, params
from starlette.datastructures import Headers
from starlette.types import Scope

from ..calls.access import Access
from ..calls.call import MAY_ACT, Acts, Call, refuse_act
from ..calls.oidc import Authenticator
from ..calls.runner import Runner
from ..calls.skill import SkillKind, Target
from ..catalog.catalog import Catalog
from ..config.settings import Settings, Use
from ..csi.host import HostCsi
from ..csi.operations import Services
from ..errors import Forbidden, InvalidRequest, Overloaded
from ..jobs.service import Jobs
from ..telemetry import caller_name

ENDPOINTS: dict[SkillKind, str] = {"function": "run", "message_stream": "message-stream"}

AskSupervisor = Callable[..., Awaitable[Any]]
"""Takes the name of what is asked, and its arguments."""


@dataclass
class Host:
    """`started` ends once models and skills are loaded, or with the reason why they cannot be.

    A reload replaces `settings`, so its namespaces and tokens are to be read from here alone.
    """

    settings: Settings
    services: Services
    catalog: Catalog
    runner: Runner
    jobs: Jobs
    started: asyncio.Task[None]
    supervisor: AskSupervisor | None = None
    """It answers for the host as a whole, if this process is one of several."""
    authenticator: Authenticator = field(default_factory=Authenticator)

    async def find(
        self, call: Call, namespace: str, name: str, kind: SkillKind | None = None
    ) -> Target:
        with call.answering():  # A draft may raise while it is imported.
            target = Target(namespace, name, await self.catalog.get(namespace, name))
        if kind not in (None, target.skill.kind):
            raise InvalidRequest(
                f"'{target}' is a {target.skill.kind.replace('_', ' ')} skill. "
                f"Call it at /v1/skills/{target}/{ENDPOINTS[target.skill.kind]}."
            )
        return target

    def csi(
        self, access: Access, namespace: str | None = None, acts: Acts | None = None
    ) -> HostCsi:
        """For a direct request: in `namespace`, or else with all that the token may use."""
        grants = access.grants_in(self.settings, namespace)
        call = Call.of(access, grants=grants, acts=acts or Acts())
        return HostCsi(self.services, call)

    async def fault(self) -> str | None:
        """Why the host is not ready, though this process has started."""
        return await self.supervisor("fault") if self.supervisor else self.services.inference.fault

    async def cached_skills(self) -> list[str]:
        if self.supervisor is None:
            return self.catalog.cached()
        return sorted(set().union(*await self.supervisor("cached")))

    async def evict(self, namespace: str, name: str) -> bool:
        if self.supervisor is None:
            return await self.catalog.evict(namespace, name)
        return any(await self.supervisor("evict", namespace, name, None))


async def _host(request: Request) -> Host:
    host: Host = request.app.state.host
    return host


HostDep = Annotated[Host, Depends(_host)]


async def _access(request: Request, host: HostDep) -> Access:
    request.state.identifying = True
    authorization = request.headers.get("authorization")
    access = await host.authenticator.authenticate(host.settings, authorization)
    request.state.token, request.state.identifying = access.token, False
    caller_name.set(access.token)
    if access.token is None:
        _refuse_embedding(request.headers, host.settings)
    return replace(access, address=address_of(request.scope))


def address_of(scope: Scope) -> str | None:
    client: tuple[str, int] | None = scope.get("client")
    return client[0] if client else None


def _refuse_embedding(headers: Headers, settings: Settings) -> None:
    """A page sends no `Origin` for an `<object>` or an `<img>`, yet learns whether it loaded."""
    foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign and "origin" not in headers and headers.get("sec-fetch-dest") != "document":
        page = "/".join(headers.get("referer", "").split("/")[:3])
        if not {page, "*"} & set(settings.access.cors_origins):
            raise Forbidden(
                "A page of another site may not embed this address. "
                "List its origin in access.cors-origins."
            )


AccessDep = Annotated[Access, Depends(_access)]


async def _call(request: Request, access: AccessDep) -> Call:
    call = Call.of(access)
    request.state.acts = call.acts
    may_act = request.headers.get(MAY_ACT, "true").lower()
    if may_act not in ("true", "false"):
        raise InvalidRequest(f"The header {MAY_ACT} is `true` or `false`.")
    if may_act == "false":
        call.acts.listeners.append(refuse_act)
    return call


CallDep = Annotated[Call, Depends(_call)]
"""For a route that can act. The call has no grants yet."""


async def _csi(host: HostDep, access: AccessDep) -> HostCsi:
    return host.csi(access)


CsiDep = Annotated[HostCsi, Depends(_csi)]
"""The CSI with the grants of the caller's token."""


def allowed(use: Use) -> params.Depends:
    """For `include_router`, so that no route is open by oversight."""

    async def require(access: AccessDep) -> None:
        access.require(use)

    return params.Depends(require)


async def _admit(request: Request, host: HostDep, access: AccessDep) -> AsyncIterator[None]:
    # Apart from skill calls, since a skill's tool may call back into the host. There is no queue
    # here, because the engine has one that is fair between callers.
    places, party = host.services.capacity.shares("direct_requests"), (access.token, "")
    if room := places.admits(party):
        await request.body()  # An upload that stalls must hold no place.
    if not (room and places.try_take(party)):
        limit = host.settings.limits.describe("direct_requests")
        raise Overloaded(f"The host is busy: open requests are at {limit}. Try again shortly.")
    try:
        yield
    finally:
        places.add(party, -1)


ADMITTED = Depends(_admit)
"""A known caller's request has a place from the end of its body to the end of its reply."""
