"""The `pharia-host` command. Each command imports what is heavy only when it runs."""

from importlib.util import find_spec

import click

from .call import call
from .check import check
from .datasets import batch, eval_, tune
from .index import index
from .run import cluster, prefetch, run
from .store import store


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError:
            if find_spec("wasmtime") and find_spec("fastapi"):
                raise
            raise click.ClickException(
                "The host is not installed. Install pharia-local with the extra `host`."
            ) from None
        except Exception as error:
            from pharia_skill.csi import CsiError

            if isinstance(error, CsiError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pharia-local")
def main() -> None:
    """Serve skills in a sandbox, on local models."""


main.add_command(run)
main.add_command(prefetch)
main.add_command(call)
main.add_command(batch)
main.add_command(eval_)
main.add_command(tune)
main.add_command(index)
main.add_command(store)
main.add_command(check)
main.add_command(cluster)
