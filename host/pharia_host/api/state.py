"""How a route reaches the host's parts."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from ..catalog.catalog import Catalog
from ..catalog.runner import Runner
from ..config.settings import Settings
from ..csi.host import HostCsi
from ..csi.services import Services
from .admission import DirectRequests
from .auth import AccessDep


@dataclass(frozen=True)
class Host:
    """`started` ends once models and skills are loaded, or with the reason why they cannot be."""

    settings: Settings
    services: Services
    catalog: Catalog
    runner: Runner
    direct: DirectRequests
    started: asyncio.Task[None]


async def _host(request: Request) -> Host:
    host: Host = request.app.state.host
    return host


HostDep = Annotated[Host, Depends(_host)]


async def _csi(host: HostDep, access: AccessDep) -> HostCsi:
    return HostCsi(host.services, access.call(host.settings))


CsiDep = Annotated[HostCsi, Depends(_csi)]
"""The CSI with the grants of the caller's token."""
