"""`pharia-skill`. Commands import what is heavy when they run, so that `--help` is quick."""

import click

from .build import build


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pharia-local")
def main() -> None:
    """Make skills, build them into WebAssembly components and share them."""


main.add_command(build)
