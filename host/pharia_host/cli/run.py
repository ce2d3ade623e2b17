"""`pharia-host run`, and `prefetch` and `cluster`, which take the same settings."""

import os
import signal
import threading
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..engine.cores import usable_cores
from .options import Command, host_options, read_settings

if TYPE_CHECKING:
    from ..config.settings import Settings

_MOST_BY_DEFAULT = 8
_OPTIONS = (
    click.argument(
        "directory",
        metavar="[DIR]",
        required=False,
        type=click.Path(exists=True, file_okay=False, path_type=Path),
    ),
    click.option("--port", type=int, help="By default 8081. With `run`, 0 picks a free one."),
    click.option("--bind", metavar="ADDRESS", help="By default 127.0.0.1. Any other needs tokens."),
    click.option("--no-auth", is_flag=True, help="Let in callers without a token, on any address."),
    click.option(
        "--drafts/--no-drafts",
        default=None,
        help="Serve .py skills too. By default on loopback only.",
    ),
)


def _run_options(command: Command) -> Command:
    """Adds the arguments that `_read_settings` takes."""
    command = host_options(command)
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _read_settings(directory: Path | None, no_auth: bool, **flags: Any) -> "Settings":
    return read_settings(
        **flags,
        access={"no-auth": no_auth or None},
        namespaces={"local": {"directory": directory and str(directory)}},
    )


def _begin(flags: dict[str, Any], log_format: str | None = None) -> "Settings":
    """Reads the settings, and logs as they say."""
    from ..telemetry import configure_logging

    # Once before the settings are read, since reading them may warn.
    configure_logging("info", log_format or "auto")
    settings = _read_settings(**flags)
    configure_logging(settings.log_level, log_format or settings.log_format)
    return settings


@click.command()
@_run_options
@click.option(
    "--processes",
    type=int,
    metavar="N",
    help="Server processes in front of the one engine. By default 1 on a CPU, and more on a GPU.",
)
def run(**flags: Any) -> None:
    """Serve the models, and the skills in DIR as the namespace `local`.

    SIGHUP reloads the namespaces and the tokens from the settings.
    """
    # Until the host can reload, the signal would end it.
    signal.signal(signal.SIGHUP, lambda *_: None)

    from ..app import check_settings
    from .server import listen, serve

    settings = _begin(flags)
    # By name, so that a file which has gone is an error and not an empty one.
    again: dict[str, Any] = flags | {"config": settings.file}
    read_again = partial(_read_settings, **again)
    if (processes := settings.processes or default_processes(settings.engine.device)) == 1:
        serve(settings, read_again)
        return

    import uvloop

    from .supervisor import Supervisor

    check_settings(settings)
    with listen(settings) as listener:
        uvloop.run(Supervisor(settings, processes, listener, read_again).run())


def default_processes(device: str, devices: Path = Path("/dev")) -> int:
    """One on a CPU, whose cores the engine needs. Without torch, a GPU is found in `/dev`."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    present = any(devices.glob("nvidia[0-9]*")) and not hidden
    if device == "cpu" or (device == "auto" and not present):
        return 1
    return max(2, min(usable_cores() // 2, _MOST_BY_DEFAULT))


@click.command()
@_run_options
def prefetch(**flags: Any) -> None:
    """Fetch all that `run` needs with the same arguments, so that it starts with no network.

    It downloads the models, pulls and compiles the skills, and builds the runner for drafts.
    """
    import asyncio

    from huggingface_hub.constants import HF_HUB_CACHE

    from ..app import prefetch_all

    settings = _begin(flags, "text")
    if failed := asyncio.run(prefetch_all(settings, click.echo)):
        raise click.ClickException("\n".join(failed))
    click.echo("All is fetched. Keep these folders:")
    for folder in (HF_HUB_CACHE, settings.cache_dir, settings.data_dir):
        click.echo(f"  {folder}")


@click.command()
@_run_options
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
def cluster(replicas: int | None, address: str | None, detach: bool, **flags: Any) -> None:
    """Serve what `run` serves, from several replicas on Ray Serve."""
    if find_spec("ray") is None:
        raise click.ClickException("Ray is missing. Install pharia-local with the extra `cluster`.")
    if detach and address is None:
        raise click.UsageError("--detach needs --address, since a Ray of our own ends with us.")
    settings = _begin(flags)
    # Ray reads these when it is imported.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if address is None:
        # Despite its name, this makes Ray's node listen on loopback, on every system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ..cluster.deployment import deployed

    with deployed(settings, address, replicas, keep=detach) as plan:
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())
        host = f"[{settings.bind.strip('[]')}]" if ":" in settings.bind else settings.bind
        click.echo(f"Replicas: {plan.replicas}, each on {'a GPU' if plan.gpus else 'the CPU'}")
        click.echo(f"Ready on http://{host}:{settings.port}")
        if not detach:
            stopped.wait()
