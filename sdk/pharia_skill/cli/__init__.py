"""`pharia-skill`. Commands import what is heavy when they run, so that `--help` is quick."""

import click

from .build import build
from .new import new
from .registry import diff, inspect, publish, pull, tag


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pharia-local")
def main() -> None:
    """Make skills, build them into WebAssembly components and share them."""


main.add_command(new)
main.add_command(build)
main.add_command(publish)
main.add_command(tag)
main.add_command(pull)
main.add_command(inspect)
main.add_command(diff)
