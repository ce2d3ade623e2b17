"""The one place that wires the parts together: for a server, a single skill or a prefetch."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import NoReturn, cast

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect

from pharia_skill.csi import CsiError

from .admission import Capacity
from .api import csi, documents, jobs, marks, openai, pages, scoring, skills
from .api.metrics import serve_metrics
from .api.middleware import Paced, Reported, SameMachineOnly, Transfers
from .api.state import ADMITTED, AskSupervisor, Host, allowed
from .api.transport import ERROR_KIND, SKILL_DIGEST, error_response
from .calls.access import Grants, check_exposure, warn_of_unknown_namespaces
from .calls.audit import AuditLog
from .calls.call import ACTED
from .calls.runner import FindSkill, Runner, SkillCalls
from .calls.skill import Target
from .catalog.catalog import Catalog, LocalSkills, keep_tools
from .config.namespaces import NamespaceSettings
from .config.settings import Settings
from .csi.host import BlockingCsi, HostCsi
from .csi.operations import Services
from .documents.service import Documents
from .engine.client import Engine
from .errors import HostError
from .inference.service import Inference
from .jobs.service import Jobs
from .outbound import Outbound, check_services
from .sandbox.drafts import Drafts
from .sandbox.loader import Sandbox
from .store.service import KeyValueStore
from .tasks import run_all
from .telemetry import Metrics, open_tracer
from .tools.toolbox import Toolbox
from .workers.pool import Workers


@dataclasses.dataclass(frozen=True)
class Core:
    """What a host has only once. With several processes, these stand in for the supervisor's."""

    capacity: Capacity
    engine: Engine
    workers: Workers
    tools: Toolbox
    supervisor: AskSupervisor | None = None
    one_machine: bool = True
    """False in a cluster of several, where a file would give each its own index and store."""

    @classmethod
    def of(cls, settings: Settings, capacity: Capacity | None = None) -> "Core":
        capacity = capacity or Capacity(settings.limits)
        return cls(capacity, Engine(settings.engine), Workers(settings.limits), Toolbox())

    async def close(self) -> None:
        await self.tools.close()
        await self.engine.close()
        await self.workers.close()

    def export(self, metrics: Metrics) -> None:
        watch, engine = metrics.watch, self.engine
        waiting, direct = map(self.capacity.shares, ("waiting_calls", "direct_requests"))
        watch("pharia_calls_waiting", "Skill calls in the queue.", lambda: waiting.used)
        watch("pharia_direct_requests", "Open requests with no skill.", lambda: direct.used)
        for name, field, meaning in (
            ("jobs_running", "running", "Jobs in the batch."),
            ("jobs_waiting", "waiting", "Jobs in the queue."),
            ("prompt_tokens_total", "prompt_tokens", "Prompt tokens, cached or not."),
            ("cached_tokens_total", "cached_tokens", "Prompt tokens found in the KV cache."),
            ("steps_total", "steps", "Forward passes."),
            ("restarts_total", "restarts", "Restarts of the engine."),
        ):
            watch(f"pharia_engine_{name}", meaning, partial(attrgetter(f"stats.{field}"), engine))


class _OnOneMachineOnly:
    """Refuses every use of a part, so that a cluster which needs none works without a database."""

    def __init__(self, part: str, key: str) -> None:
        self._refusal = (
            f"{part} is a file on each machine of this cluster, so they would not see each "
            f"other's changes. Set `{key}` to a PostgreSQL database."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise HostError(self._refusal)


@asynccontextmanager
async def open_services(settings: Settings, core: Core | None = None) -> AsyncIterator[Services]:
    """All that the CSI needs. Models load on first use."""
    async with AsyncExitStack() as stack:
        tracer = stack.enter_context(
            open_tracer(settings.otel_endpoint, settings.otel_sampling_ratio)
        )
        core = core or Core.of(settings)
        stack.push_async_callback(core.close)
        inference = Inference(settings, core.workers, core.engine)
        stack.push_async_callback(inference.close)
        documents = Documents(settings, inference)
        stack.push_async_callback(documents.close)
        outbound = Outbound(settings)
        stack.push_async_callback(outbound.close)
        store = KeyValueStore(settings)
        stack.push_async_callback(store.close)
        if not core.one_machine and settings.index_url is None:
            documents = cast(Documents, _OnOneMachineOnly("The document index", "index-url"))
            if settings.store_url is None:
                store = cast(KeyValueStore, _OnOneMachineOnly("The store", "store-url"))
        yield Services(
            settings,
            inference,
            documents,
            core.tools,
            Metrics(),
            tracer,
            outbound,
            store,
            core.workers,
            core.capacity,
        )


@asynccontextmanager
async def open_local_services(settings: Settings) -> AsyncIterator[Services]:
    """Services with no server, and with the tools and the skills of the namespace `local`."""
    async with open_services(settings) as services, AsyncExitStack() as stack:
        local = settings.namespaces.get("local")
        own = (local.mcp_servers, local.native_tools) if local else ([], [])
        await services.tools.configure("local", *own)
        skills = LocalSkills(settings)
        stack.push_async_callback(skills.close)
        services, runner = _with_skills(services, skills.get, lambda _: Grants.local(settings))
        stack.push_async_callback(runner.close)
        yield services


def _with_skills(
    services: Services, find: FindSkill, grants: Callable[[str], Grants]
) -> tuple[Services, Runner]:
    """A runner, and services that call skills through it. Each needs the other."""
    services = dataclasses.replace(
        services, call_skill=lambda *request: calls.run(*request), find_skill=find
    )
    calls: SkillCalls = SkillCalls(services.settings.limits, find, _new_runner(services, grants))
    return services, calls.runner


def _new_runner(services: Services, grants: Callable[[str], Grants]) -> Runner:
    loop = asyncio.get_running_loop()
    return Runner(
        services.settings.limits,
        grants,
        lambda call: BlockingCsi(HostCsi(services, call), loop),
        services.metrics,
        services.tracer,
        services.workers,
        services.capacity,
        services.audit,
    )


@asynccontextmanager
async def open_host(settings: Settings, core: Core | None = None) -> AsyncIterator[Host]:
    """Yields at once, while models and skills load in the background."""
    core = core or Core.of(settings)
    async with open_services(settings, core) as services, AsyncExitStack() as stack:
        sandbox = stack.enter_context(
            closing(Sandbox(settings.limits, settings.cache_dir, services.capacity))
        )
        metrics, evict = services.metrics, core.supervisor and partial(core.supervisor, "evict")
        catalog = Catalog(settings, sandbox, services.tools.configure, metrics.skill_fetch, evict)
        stack.push_async_callback(catalog.close)
        services, runner = _with_skills(
            services, catalog.get, lambda namespace: Grants.of(host.settings, [namespace])
        )
        stack.push_async_callback(runner.close)
        started = asyncio.create_task(_start(services, catalog))
        stack.push_async_callback(asyncio.wait, [started])
        stack.callback(started.cancel)
        parts = catalog, runner, services.workers, services.capacity, metrics
        queue = Jobs(settings, lambda: host.settings, *parts, one_machine=core.one_machine)
        stack.push_async_callback(queue.close)
        host: Host = Host(settings, services, catalog, runner, queue, started, core.supervisor)
        queue.executor.start(started)
        stack.push_async_callback(host.authenticator.close)
        metrics.watch(
            "kernel_skill_cache_items", "Skills in memory.", lambda: len(catalog.cached())
        )
        metrics.watch(
            "pharia_calls_running", "Skill calls that are running.", lambda: runner.running
        )
        if core.supervisor is None:
            core.export(metrics)
            stack.enter_context(serve_metrics(lambda: host.settings, metrics.registry.collect))
        yield host


def check_settings(settings: Settings, *, reloading: bool = False) -> None:
    """Refuses those that a host must not serve with."""
    if not reloading:  # A broken disk must not keep a token from being withdrawn.
        AuditLog(settings.audit_log).check()
    check_exposure(settings)
    check_services(settings)
    warn_of_unknown_namespaces(settings)


def create_app(settings: Settings, core: Core | None = None) -> FastAPI:
    """The HTTP app. Its lifespan starts and stops everything; `state.host` holds the parts."""
    if not (core and core.supervisor):
        check_settings(settings)
    capacity = core.capacity if core else Capacity(settings.limits)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with open_host(settings, core or Core.of(settings, capacity)) as app.state.host:
            yield

    app = FastAPI(
        title="pharia-host",
        version=version("pharia-local"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        exception_handlers={
            CsiError: _refuse,
            ClientDisconnect: _gone,
            404: openai.unknown_route,
            405: openai.unknown_route,
        },
    )
    app.include_router(pages.router)
    for router, dependencies in (
        (skills.router, [allowed("skills")]),
        (skills.mcp_router, [allowed("skills")]),
        (jobs.router, [allowed("skills")]),
        (skills.tools_router, [allowed("tools")]),
        (csi.router, [ADMITTED]),  # Each operation says what must be allowed.
        (openai.router, [allowed("models"), ADMITTED]),
        (scoring.router, [allowed("models"), ADMITTED]),
        (marks.router, [allowed("documents"), ADMITTED]),
        (documents.router, [allowed("documents"), ADMITTED]),
    ):
        app.include_router(router, dependencies=dependencies)
    # Each of these wraps those before it.
    app.add_middleware(Transfers, settings.limits, capacity)
    app.add_middleware(GZipMiddleware, minimum_size=4096, compresslevel=1)
    if origins := settings.access.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ACTED, ERROR_KIND, SKILL_DIGEST, jobs.REPLAYED, "Location"],
        )
    if settings.loopback:
        app.add_middleware(SameMachineOnly, settings)
    app.add_middleware(Reported)
    app.add_middleware(Paced)
    return app


async def _start(services: Services, catalog: Catalog) -> None:
    await run_all([services.inference.start(), catalog.start()])


async def _refuse(request: Request, error: CsiError) -> Response:
    return error_response(error)


async def _gone(request: Request, error: ClientDisconnect) -> Response:
    """Nobody reads this. The status, which is nginx's, is for the log and the metrics."""
    return Response(status_code=499)


@dataclass(frozen=True)
class LocalRun:
    services: Services
    runner: Runner
    target: Target


@asynccontextmanager
async def open_local_run(
    settings: Settings, file: Path, *, tuned: bool = True
) -> AsyncIterator[LocalRun]:
    """One skill in the sandbox, with no server. `file` is a component, Python or a package."""
    settings = _beside(file, settings)
    async with open_local_services(settings) as services:
        runner = _new_runner(services, lambda _: Grants.local(settings))
        with closing(Sandbox(settings.limits, settings.cache_dir)) as sandbox:
            try:
                is_source = file.suffix == ".py" or file.is_dir()  # noqa: ASYNC240
                skill = await (Drafts(sandbox) if is_source else sandbox).load(file, tuned=tuned)
                yield LocalRun(services, runner, Target("local", file.stem, skill))
            finally:
                await runner.close()


def _beside(file: Path, settings: Settings) -> Settings:
    """Unless the settings say where they are, `call_skill` finds the skills beside the file."""
    local = settings.namespaces.get("local", NamespaceSettings())
    if not local.names_skills:
        local = local.model_copy(update={"directory": file.absolute().parent})
    return settings.model_copy(update={"namespaces": {**settings.namespaces, "local": local}})


async def prefetch_all(settings: Settings, report: Callable[[str], None]) -> list[str]:
    """Puts on disk all that a host would fetch or compile, and returns why any of it failed."""
    failures = []

    async def attempt(what: str, work: Awaitable[object]) -> None:
        try:
            await work
        except HostError as error:
            failures.append(f"{what}: {error}")
        else:
            report(f"{what} is ready.")

    inference = Inference(settings)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(inference.close)
        for name in inference.needed():
            await attempt(f"The model '{name}'", inference.download(name))
        sandbox = stack.enter_context(closing(Sandbox(settings.limits, settings.cache_dir)))
        # It serves nothing, and may run where the audit log's folder does not exist yet.
        catalog = Catalog(settings.model_copy(update={"audit_log": None}), sandbox, keep_tools)
        stack.push_async_callback(catalog.close)
        if settings.serves_drafts and any(its.directory for its in settings.namespaces.values()):
            await attempt("The runner for drafts", catalog.drafts.runner())
        await catalog.start()
        return failures + catalog.faults()
