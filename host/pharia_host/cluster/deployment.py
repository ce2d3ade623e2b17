"""The Serve application, and its launch on a Ray cluster or on a Ray of our own.

A Serve config names `pharia_host.cluster.deployment:application`.
"""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import PositiveInt
from ray import serve
from ray.exceptions import RayError

from ..api.middleware import LoopbackOnly
from ..app import Core, create_app
from ..calls.access import check_exposure
from ..config.layers import ConfigError, load_settings
from ..config.section import Section, split_address
from ..config.settings import Settings
from ..config.tables import merge
from ..errors import Unavailable
from ..telemetry import configure_logging
from .plan import Node, ReplicaPlan, plan

log = logging.getLogger(__name__)

NAME = "pharia-host"


class Arguments(Section):
    """The `args` of the application in a Serve config."""

    config: Path | None = None
    replicas: PositiveInt | None = None


def application(arguments: Arguments) -> serve.Application:
    settings = load_settings(arguments.config)
    return deployment(settings, plan(settings, nodes(), arguments.replicas))


def nodes() -> list[Node]:
    # Asking would start a Ray of its own if there is none yet.
    found = ray.nodes() if ray.is_initialized() else []  # type: ignore[no-untyped-call]
    return [node["Resources"] for node in found if node["Alive"]]


def deployment(settings: Settings, planned: ReplicaPlan) -> serve.Application:
    check_exposure(settings)
    if len(nodes()) > 1 and settings.index_url is None:
        log.warning("Without `index-url`, a cluster of several machines has no document index.")
        if settings.store_url is None:
            log.warning("Without `store-url`, it has no store, no approvals and no jobs either.")
    # What was left unset, such as folders and memory, is worked out on the replica's machine.
    given = merge(settings.model_dump(exclude_unset=True), {"engine": {"threads": planned.threads}})
    if settings.engine.device.startswith("cuda"):
        # Ray shows a replica only the GPU that it was given.
        given["engine"]["device"] = "cuda"
    configured = serve.deployment(
        name="Host",
        num_replicas=planned.replicas,
        ray_actor_options={"num_cpus": planned.cpus, "num_gpus": planned.gpus},
        max_ongoing_requests=planned.requests,
        graceful_shutdown_timeout_s=settings.drain_timeout + 5,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},
    )
    bound: serve.Application = configured(serve.ingress()(Replica)).bind(given, settings.file)
    return bound


class Replica:
    """A whole host: its own sandbox, catalog and engine."""

    def __init__(self, given: dict[str, Any], file: Path | None) -> None:
        settings = Settings.model_validate(given)
        settings._file = file  # It tells this project's job queue from those of others.
        configure_logging(settings.log_level, settings.log_format)
        settings = settings.model_copy(
            update={"metrics_address": _metrics_address(settings), "processes": 1}
        )
        _confine_replica_port()
        self._pharia = create_app(
            settings, replace(Core.of(settings), one_machine=len(nodes()) <= 1)
        )
        if settings.loopback:
            self._pharia.add_middleware(LoopbackOnly)
        lifespan = self._pharia.router.lifespan_context

        @asynccontextmanager
        async def loaded(app: FastAPI) -> AsyncIterator[None]:
            async with lifespan(app):
                # Ray sends requests as soon as the lifespan has begun.
                await asyncio.wait([app.state.host.started])
                yield

        self._pharia.router.lifespan_context = loaded

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._pharia

    async def check_health(self) -> None:
        """Ray asks this before the first request, and reports why the host could not start."""
        await self._pharia.state.host.started


def _metrics_address(settings: Settings) -> str | None:
    """The replicas on one machine take consecutive ports."""
    if settings.metrics_address is None:
        return None
    rank = serve.get_replica_context().rank
    port = split_address(settings.metrics_address)[1] + (rank.local_rank if rank else 0)
    return f"{settings.metrics_address.rpartition(':')[0]}:{port}"


def _confine_replica_port() -> None:
    """Serve gives each replica a port on every address, and has no setting for that.

    This moves it to the node's own address, which is loopback for a Ray that we started. Serve
    opens it after the replica's constructor has run, so that is where to call this.
    """
    from ray.serve._private import replica

    add_port = vars(replica)["add_port_to_grpc_server"]
    own = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]

    def add_own_port(server: object, address: str) -> Any:
        name = f"[{own}]" if ":" in own else own
        return add_port(server, f"{name}:{address.rpartition(':')[2]}")

    vars(replica)["add_port_to_grpc_server"] = add_own_port


@contextmanager
def deployed(
    settings: Settings, address: str | None, replicas: int | None, keep: bool
) -> Iterator[ReplicaPlan]:
    """Yields once every replica is ready. Afterwards they drain and end, unless `keep`."""
    check_exposure(settings)
    if settings.port == 0:
        raise ConfigError("Ray Serve cannot pick a free port. Name one with --port.")
    _connect(address, (replicas or 1) * (settings.engine.threads or 1))
    try:
        planned = plan(settings, nodes(), replicas)
        _check_room(planned, can_grow=address is not None)
        _deploy(settings, planned)
        yield planned
        if not keep:
            serve.delete(NAME)
    finally:
        ray.shutdown()


def _connect(address: str | None, cpus: int) -> None:
    if address is None:
        # So that any number of replicas fits. More than the machine has just share its cores.
        spare = None if cpus <= 1 else max(cpus, os.cpu_count() or 1)
        ray.init("local", num_cpus=spare, include_dashboard=False, logging_level=logging.WARNING)
        return
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise Unavailable(f"Cannot join the Ray cluster at '{address}': {error}") from None


def _check_room(planned: ReplicaPlan, can_grow: bool) -> None:
    """Ray waits for ever for resources that are not there."""
    for resource, each in (("GPU", planned.gpus), ("CPU", planned.cpus)):
        if each and (room := sum(n.get(resource, 0) // each for n in nodes())) < planned.replicas:
            shortage = f"Ray has {resource}s for {room:g} of the {planned.replicas} replicas."
            if not can_grow:
                raise ConfigError(f"{shortage} Lower --replicas, or pass --device cpu.")
            log.warning("%s Waiting for more machines to join.", shortage)


def _deploy(settings: Settings, planned: ReplicaPlan) -> None:
    try:
        serve.start(
            http_options={"host": settings.bind.strip("[]"), "port": settings.port},
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
    except (RayError, RuntimeError, TimeoutError) as error:
        raise Unavailable(
            f"Ray Serve cannot listen on {settings.bind}:{settings.port}. {_last_line(str(error))}"
        ) from None
    try:
        serve.run(deployment(settings, planned), name=NAME)
    except RuntimeError as error:
        failed = serve.status().applications.get(NAME)
        reports = [status.message for status in failed.deployments.values()] if failed else []
        cause = _last_line("".join(reports) or str(error))
        raise Unavailable(f"The replicas did not start. {cause}") from None


def _last_line(report: str) -> str:
    """Ray reports a traceback from another process, which ends with the cause."""
    return re.sub(r"^[\w.]+: ", "", report.strip().rpartition("\n")[2])
