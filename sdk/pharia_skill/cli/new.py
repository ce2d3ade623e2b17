"""`pharia-skill new`."""

import keyword
import re
import shlex
import shutil
import sys
from pathlib import Path
from string import Template

import click

from .templates import TEMPLATES

_LIBRARIES = {"pharia_host", "pharia_skill", "pydantic", "pytest", "tzdata"}


@click.command()
@click.argument("name", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--kind",
    type=click.Choice(list(TEMPLATES)),
    default="function",
    show_default=True,
    help="It answers with a value, streams its answer, or continues a conversation.",
)
def new(name: Path, kind: str) -> None:
    """Write a working skill, NAME.py, and its test.

    NAME may start with a folder, as in skills/summarize.
    """
    folder, module = name.parent, _module_name(name)
    template = TEMPLATES[kind]
    skill, test = folder / f"{module}.py", folder / f"test_{module}.py"
    for path in (skill, test, folder / module / "__init__.py"):
        if path.exists():
            raise click.ClickException(f"{path} exists already. Choose another name.")
    is_taken = re.search(rf"\b{module}\b", template.skill + template.test)
    names = {
        # Beside an `__init__.py`, pytest imports the test as a part of that package.
        "module": f".{module}" if (folder / "__init__.py").exists() else module,
        # The function must not hide a name that the template uses.
        "function": "run" if is_taken else module,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in ((skill, template.skill), (test, template.test)):
            with path.open("x", encoding="utf-8") as file:
                file.write(Template(text).substitute(names))
    except OSError as error:
        raise click.ClickException(f"Cannot write {error.filename}: {error.strerror}.") from None
    click.echo(f"Wrote {skill} and {test}.\n")
    for purpose, command in {
        "Test": ["pytest", test],
        "Try": ["pharia-host", "call", skill, "--input", template.input],
        "Serve": ["pharia-host", "run", folder],
        "Build": ["pharia-skill", "build", skill],
    }.items():
        click.echo(f"  {purpose:<6} {shlex.join(map(str, command))}")
    if not shutil.which("pytest"):
        click.echo("\nThe test needs `pip install pytest`.")


def _module_name(path: Path) -> str:
    from ..build.discovery import is_servable

    name = path.name.removesuffix(".py").replace("-", "_")
    if not name.isidentifier() or keyword.iskeyword(name):
        problem = "is no Python name. Use letters, digits and underscores, and start with a letter"
    elif name in sys.stdlib_module_names or name in _LIBRARIES:
        problem = f"is the name of another module. Try {name}_skill"
    elif not is_servable(name):
        problem = "looks like a test or a private module, and the host skips those"
    else:
        return name
    raise click.BadParameter(f"'{path.name}' {problem}.", param_hint="NAME")
