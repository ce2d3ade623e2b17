"""`pharia-skill publish`, `tag`, `pull`, `inspect` and `diff`, and their way to a registry."""

import json
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import click

from .. import environment
from ..csi import CsiError
from ..registry import RegistryError
from ..registry.artifact import LAYER, Artifact, Descriptor, NotASkill, SkillFacts, digest_of
from ..registry.compatibility import breaks
from ..registry.reference import Reference
from .progress import progress_bar

if TYPE_CHECKING:
    from ..registry.client import Progress, Registry, Tagged
    from ..registry.signatures import PrivateKey

Command = TypeVar("Command", bound=Callable[..., None])
Result = TypeVar("Result")

_OPTIONS = (
    click.option("-R", "--registry", help="Such as ghcr.io.  [env: SKILL_REGISTRY]"),
    click.option("-r", "--repository", help="The path before the name.  [env: SKILL_REPOSITORY]"),
    click.option("-u", "--username", help="[env: SKILL_REGISTRY_USER; default: Docker's login]"),
    click.option("-p", "--token", help="The password or token.  [env: SKILL_REGISTRY_TOKEN]"),
    click.option("--plain-http", is_flag=True, help="Use HTTP without TLS, even beyond loopback."),
)
_TARGETS = {
    "local": "local (runs on pharia-host only)",
    "pharia": "pharia (runs on pharia-host and on PhariaEngine)",
}


def _connection_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True, repr=False)
class _RegistryAccess:
    """Flags win over the environment, and that over the nearest `.env`."""

    flags: Mapping[str, Any]
    variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        return cls(flags, variables())

    @property
    def registry(self) -> str:
        registry = self._setting("registry", "SKILL_REGISTRY")
        # Which scheme is used is up to the host's address and --plain-http.
        return registry.removeprefix("https://").removeprefix("http://")

    @property
    def repository(self) -> str:
        return self._setting("repository", "SKILL_REPOSITORY")

    def reference(self, text: str) -> Reference:
        with _reported():
            return Reference.parse(text, self.registry, self.repository)

    def run(self, reference: Reference, work: Callable[["Registry"], Awaitable[Result]]) -> Result:
        import asyncio

        from ..registry.client import Registry
        from ..registry.credentials import Credentials

        user, token = self._login(reference.registry)
        credentials = Credentials(user or None, token) if token else None

        async def connected() -> Result:
            plain = self.flags["plain_http"]
            async with aclosing(Registry(reference.registry, credentials, plain_http=plain)) as to:
                return await work(to)

        with _reported():
            return asyncio.run(connected())

    def _setting(self, flag: str, variable: str) -> str:
        given: str | None = self.flags[flag]
        return (self.variables.get(variable) or "" if given is None else given).strip()

    def _login(self, host: str) -> tuple[str, str]:
        home = (self.variables.get("SKILL_REGISTRY") or "").rpartition("://")[2].partition("/")[0]
        if home.strip().lower() in ("", host):
            user = self._setting("username", "SKILL_REGISTRY_USER")
            token = self._setting("token", "SKILL_REGISTRY_TOKEN")
        else:
            # The variables hold the login for SKILL_REGISTRY, which no other host may see.
            user, token = self.flags["username"] or "", self.flags["token"] or ""
        if user and not token:
            raise click.ClickException(
                f"The user '{user}' has no password for {host}: "
                "pass --token, or set SKILL_REGISTRY_TOKEN."
            )
        return user, token


def variables() -> dict[str, str]:
    with _reported():
        return environment.variables()


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (CsiError, RegistryError) as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Explain why `file` gave no skill."""
    try:
        yield
    except NotASkill as error:
        advice = f" Build it first: pharia-skill build {file}" if file.suffix == ".py" else ""
        raise click.ClickException(f"{file} is no skill: {error}.{advice}") from None
    except OSError as error:
        raise click.ClickException(f"Cannot read {file}: {error.strerror}.") from None


def _component_path(given: str) -> Path:
    """`haiku` stands for `haiku.wasm`, also where a package of that name lies beside it."""
    completed = Path(f"{given}.wasm")
    as_given = given.endswith(".wasm") or (Path(given).is_file() and not completed.is_file())
    return Path(given) if as_given else completed


@contextmanager
def _transfer(label: str, total: int) -> Iterator["Progress"]:
    text = f"{label} ({total / 1e6:.1f} MB)"
    with progress_bar(text) as show:
        yield lambda done: show(text, done / max(total, 1))


@click.command()
@click.argument("file")
@click.option("-n", "--name", help="The skill's name.  [default: the file's stem]")
@click.option("-t", "--tag", default="latest", show_default=True, help="The version's label.")
@click.option(
    "--key",
    type=click.Path(path_type=Path),
    help="Sign with this private key.  [its password: COSIGN_PASSWORD]",
)
@_connection_options
def publish(file: str, name: str | None, tag: str, key: Path | None, **flags: Any) -> None:
    """Push a component to an OCI registry.

    It becomes REGISTRY/REPOSITORY/NAME:TAG. The variables may also stand in a .env file.
    """
    path = _component_path(file)
    with _reading(path):
        artifact = Artifact.from_file(path)
    connection = _RegistryAccess.from_flags(flags)
    if not connection.registry:
        raise click.ClickException("There is no registry: pass --registry, or set SKILL_REGISTRY.")
    with _reported():
        parts = (connection.registry, connection.repository, name or path.stem)
        reference = Reference.join(*parts, tag=tag)
    signer = _private_key(key, connection.variables) if key else None
    if (scorecard := artifact.facts.scorecard) and scorecard.holds_cases:
        _warn("The tuning holds the text of cases. Whoever can pull the skill can read them.")
    with _transfer(f"Uploading {path.name}", len(artifact.layer)) as progress:
        tagged = connection.run(
            reference, lambda to: to.push(reference, artifact, progress, signer)
        )
    click.echo(f"Published {reference}" + f", signed with {key}" * bool(key))
    _show_tagged(connection, reference, tagged)
    click.echo(f"Target: {_TARGETS[artifact.facts.component.target]}")


def _private_key(file: Path, variables: Mapping[str, str]) -> "PrivateKey":
    from ..registry import signatures

    def password() -> str:
        if (given := variables.get("COSIGN_PASSWORD")) is not None:
            return given
        if not sys.stdin.isatty():
            raise click.ClickException(f"{file} has a password. Set COSIGN_PASSWORD.")
        return str(click.prompt("Password", "", hide_input=True, show_default=False, err=True))

    try:
        with _reading(file):
            return signatures.private_key(file.read_bytes(), password)
    except signatures.BadKey as error:
        raise click.ClickException(f"Cannot sign with {file}: {error}.") from None


@click.command()
@click.argument("reference")
@click.argument("tag")
@_connection_options
def tag(reference: str, tag: str, **flags: Any) -> None:
    """Point TAG at a published version, to promote it or to roll back. Nothing is downloaded.

    REFERENCE is REGISTRY/REPOSITORY/NAME, or NAME alone, with :TAG or @DIGEST.
    """
    connection = _RegistryAccess.from_flags(flags)
    source = connection.reference(reference)
    with _reported():
        target = replace(source, tag=tag, digest=None)

    async def point(registry: "Registry") -> "Tagged":
        return await registry.tag(target, await registry.resolve(source))

    tagged = connection.run(source, point)
    click.echo(f"Tagged {source} as {target}")
    _show_tagged(connection, target, tagged)


def _show_tagged(connection: _RegistryAccess, reference: Reference, tagged: "Tagged") -> None:
    click.echo(f"Digest: {tagged.digest}")
    if tagged.before not in (None, tagged.digest):
        click.echo(f"Moved the tag '{reference.tag}' from {tagged.before}")
        before = replace(reference, digest=tagged.before)
        click.echo(f"To roll back: pharia-skill tag {before} {reference.tag}")
        after = replace(reference, digest=tagged.digest)
        for sentence in connection.run(reference, lambda at: _breaks(at, before, after)):
            _warn(sentence)


async def _breaks(registry: "Registry", *versions: Reference) -> list[str]:
    """The tag has moved by now, so nothing here may fail the command."""
    try:
        old, new = [await registry.facts(each, await registry.resolve(each)) for each in versions]
    except RegistryError as error:
        return [f"The versions were not compared. {error}"]
    found = breaks(old, new) if old and new else []
    if not (old and old.metadata and new and new.metadata):
        found.append("The schemas were not compared, since a version does not state them.")
    return found


def _warn(text: str) -> None:
    click.echo(f"Warning: {text}", err=True)


@click.command()
@click.argument("reference")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    default=".",
    help="The file to write, or a folder for it.  [default: ./NAME.wasm]",
)
@_connection_options
def pull(reference: str, output: Path, **flags: Any) -> None:
    """Download a component from an OCI registry.

    REFERENCE is REGISTRY/REPOSITORY/NAME, or NAME alone, with :TAG or @DIGEST.
    """
    connection = _RegistryAccess.from_flags(flags)
    source = connection.reference(reference)
    path = output / f"{source.name}.wasm" if output.is_dir() else output

    async def download(registry: "Registry") -> str:
        manifest = await registry.resolve(source)
        layer = manifest.layer
        try:
            is_there = path.stat().st_size == layer.size
            is_there = is_there and digest_of(path.read_bytes()) == layer.digest
        except OSError:
            is_there = False
        if not is_there:
            with _transfer(f"Downloading {path.name}", layer.size) as progress:
                await registry.pull(source, layer, path, progress)
        return manifest.digest

    digest = connection.run(source, download)
    click.echo(f"Pulled {source} to {path}")
    click.echo(f"Digest: {digest}")


@click.command()
@click.argument("skill", metavar="FILE_OR_REFERENCE")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the imports and schemas.")
@_connection_options
def inspect(skill: str, as_json: bool, **flags: Any) -> None:
    """Show a component's kind, target, size, digest and scorecard."""
    found = _look_up(skill, flags)
    component, scorecard = found.facts.component, found.facts.scorecard
    rows: dict[str, Any] = found.origin | {
        "kind": component.kind,
        "target": component.target,
        "size": found.layer.size,
        "component": found.layer.digest,
        "exports": component.exports,
        "imports": component.imports,
    }
    if as_json:
        stated = found.facts.model_dump(mode="json", exclude={"component"})
        click.echo(json.dumps(rows | {k: v for k, v in stated.items() if v}, indent=2))
        return
    imports = [name for name in component.imports if not name.startswith("wasi:")]
    if wasi := len(component.imports) - len(imports):
        imports.append(f"{wasi} WASI interfaces")
    rows |= {"size": f"{found.layer.size / 1e6:.1f} MB", "imports": imports}
    _show_table(rows | {"tuning": scorecard.lines() if scorecard else []})


@click.command()
@click.argument("old")
@click.argument("new")
@_connection_options
def diff(old: str, new: str, **flags: Any) -> None:
    """Compare two versions' schemas and scorecards. Fail if callers would break or the score fell.

    Each is a component's file, or NAME:TAG or another reference to a published one.
    """
    before, after = (_look_up(skill, flags).facts for skill in (old, new))
    for label, facts in (("old", before), ("new", after)):
        _show_table({label: [facts.scorecard.score] if facts.scorecard else []})
    if len({f.scorecard.against_teacher for f in (before, after) if f.scorecard}) > 1:
        click.echo("The scores are not compared, since one is only agreement with a teacher.")
    for sentence in (found := breaks(before, after)):
        click.echo(sentence)
    for name, facts in ((old, before), (new, after)):
        if facts.metadata is None:
            raise click.ClickException(
                f"{name} does not state its schemas, so they were not compared. "
                "Build it with this version of pharia-skill."
            )
    if found:
        raise click.ClickException(f"{new} cannot simply take the place of {old}.")
    same = "The schemas are the same. " * (before.metadata == after.metadata)
    click.echo(f"{same}No caller would break, and no score fell.")


@dataclass(frozen=True)
class _Found:
    origin: dict[str, Any]
    layer: Descriptor
    facts: SkillFacts


def _look_up(skill: str, flags: Mapping[str, Any]) -> _Found:
    path = _component_path(skill)
    if path.is_file() or skill.endswith((".wasm", ".py")) or skill.startswith((".", "/")):
        with _reading(path):
            content = path.read_bytes()
            facts = SkillFacts.of_component(content)
        return _Found({"file": str(path)}, Descriptor.of(LAYER, content), facts)
    connection = _RegistryAccess.from_flags(flags)
    reference = connection.reference(skill)
    try:
        return connection.run(reference, lambda registry: _published(registry, reference))
    except NotASkill as error:
        raise click.ClickException(f"{reference} is no skill: {error}.") from None


async def _published(registry: "Registry", reference: Reference) -> _Found:
    manifest = await registry.resolve(reference)
    layer = manifest.layer
    facts = await registry.facts(reference, manifest)
    if facts is None:
        with (
            tempfile.TemporaryDirectory() as folder,
            _transfer(f"Downloading {reference.name}", layer.size) as progress,
        ):
            path = Path(folder, "skill.wasm")
            await registry.pull(reference, layer, path, progress)
            facts = SkillFacts.of_component(path.read_bytes())  # noqa: ASYNC240
    return _Found({"reference": str(reference), "digest": manifest.digest}, layer, facts)


def _show_table(rows: Mapping[str, str | Sequence[str]]) -> None:
    for key, value in rows.items():
        for number, item in enumerate([value] if isinstance(value, str) else value):
            click.echo(f"{'' if number else key.title() + ':':<11}{item}")
