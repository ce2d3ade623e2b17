"""`pharia-host cluster`."""

import os
import signal
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from .options import host_options, read_settings


@click.command()
@click.argument(
    "directory",
    metavar="[DIR]",
    required=False,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--replicas",
    type=click.IntRange(min=1),
    help="By default one for each GPU or, without any, for each machine.",
)
@click.option(
    "--address",
    envvar="RAY_ADDRESS",
    show_envvar=True,
    help="A Ray cluster to join: HOST:PORT, or auto. By default Ray is started on this machine.",
)
@click.option("--detach", is_flag=True, help="Return once ready, and leave the replicas running.")
@click.option("--port", type=int, help="By default 8081.")
@click.option("--bind", metavar="ADDRESS", help="By default 127.0.0.1. Any other needs tokens.")
@click.option("--no-auth", is_flag=True, help="Let in callers without a token, on any address.")
@host_options
def cluster(
    directory: Path | None,
    replicas: int | None,
    address: str | None,
    detach: bool,
    port: int | None,
    bind: str | None,
    no_auth: bool,
    **flags: Any,
) -> None:
    """Serve what `run` serves, from several replicas on Ray Serve."""
    if find_spec("ray") is None:
        raise click.ClickException("Ray is missing. Install pharia-local with the extra `cluster`.")
    if detach and address is None:
        raise click.UsageError("--detach needs --address, since a Ray of our own ends with us.")
    from ..telemetry.logs import configure_logging

    configure_logging("info", "auto")
    settings = read_settings(
        **flags,
        port=port,
        bind=bind,
        access={"no-auth": no_auth or None},
        namespaces={"local": {"directory": directory and str(directory)}},
    )
    configure_logging(settings.log_level, settings.log_format)
    # Ray reads these when it is imported.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if address is None:
        # Despite its name, this makes Ray's node listen on loopback, on every system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ..cluster.launch import deployed

    with deployed(settings, address, replicas, keep=detach) as plan:
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())
        host = f"[{settings.bind.strip('[]')}]" if ":" in settings.bind else settings.bind
        click.echo(f"Replicas: {plan.replicas}, each on {'a GPU' if plan.gpus else 'the CPU'}")
        click.echo(f"Ready on http://{host}:{settings.port}")
        if not detach:
            stopped.wait()
