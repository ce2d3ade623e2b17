"""`pharia-host run`."""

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
@click.option("--port", type=int, help="By default 8081. 0 picks a free one.")
@click.option("--bind", metavar="ADDRESS", help="By default 127.0.0.1. Any other needs tokens.")
@click.option("--no-auth", is_flag=True, help="Let in callers without a token, on any address.")
@click.option(
    "--drafts/--no-drafts", default=None, help="Serve .py skills too. By default on loopback only."
)
@host_options
def run(
    directory: Path | None,
    port: int | None,
    bind: str | None,
    no_auth: bool,
    drafts: bool | None,
    **flags: Any,
) -> None:
    """Serve the models, and the skills in DIR as the namespace `local`."""
    from ..telemetry.logs import configure_logging
    from .server import serve

    # Once before the settings are read, since reading them may warn.
    configure_logging("info", "auto")
    settings = read_settings(
        **flags,
        port=port,
        bind=bind,
        drafts=drafts,
        access={"no-auth": no_auth or None},
        namespaces={"local": {"directory": directory and str(directory)}},
    )
    configure_logging(settings.log_level, settings.log_format)
    serve(settings)
