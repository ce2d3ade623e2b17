"""A skill as an OCI artifact, and what its component imports and exports.

The SDK has no wasmtime, so those are read from the component's bytes, whose encoding is that of
`design/mvp/Binary.md` in the WebAssembly component model.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from .. import tuning, wasm
from .reference import DIGEST

_IMPORTS, _EXPORTS = 10, 11
_CORE, _VALUE, _TYPE = 0, 2, 3

_KINDS = {
    "pharia:skill/skill-handler": "function",
    "pharia:skill/message-stream": "message_stream",
    "pharia-local:skill/function-handler": "function",
    "pharia-local:skill/stream-handler": "message_stream",
}
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.wasm.config.v0+json"
LAYER = "application/wasm"
METADATA_SECTION = "pharia-local:metadata"
# The layout requires a date. A real one would give the same bytes another digest each time.
_CREATED = "1970-01-01T00:00:00Z"


class NotASkill(ValueError):
    """The message completes a sentence such as "x.wasm is no skill: ..."."""


@dataclass(frozen=True)
class ComponentInterface:
    imports: tuple[str, ...]
    exports: tuple[str, ...]

    @property
    def handler(self) -> str:
        """The interface through which a host runs the skill, with its version."""
        for name in self.exports:
            if name.partition("@")[0] in _KINDS:
                return name
        shown = ", ".join(self.exports[:5]) or "nothing"
        raise NotASkill(f"it exports no skill handler (it exports {shown})")

    @property
    def kind(self) -> str:
        return _KINDS[self.handler.partition("@")[0]]

    @property
    def target(self) -> Literal["local", "pharia"]:
        """The `--target` that it was built for. Only `pharia` links on PhariaEngine."""
        names = (self.handler, *self.imports)
        return "local" if any(name.startswith("pharia-local:") for name in names) else "pharia"


def read_component(content: bytes) -> ComponentInterface:
    """Raises `NotASkill` unless `content` is a whole component with a skill handler."""
    imports: list[str] = []
    exports: list[str] = []
    try:
        wasm.check_component(content)
        for section, data in wasm.sections(content):
            body = _NameReader(data)
            if section == _IMPORTS:
                imports += (body.imported() for _ in range(body.number()))
            elif section == _EXPORTS:
                exports += (body.exported() for _ in range(body.number()))
    except wasm.Malformed as error:
        raise NotASkill(str(error)) from None
    component = ComponentInterface(tuple(imports), tuple(exports))
    _ = component.handler
    return component


class _NameReader(wasm.ByteReader):
    def imported(self) -> str:
        name = self._name()
        self._skip_type()
        return name

    def exported(self) -> str:
        name = self._name()
        if self.byte() == _CORE:
            self.byte()
        self.number()
        if self.byte():
            self._skip_type()
        return name

    def _name(self) -> str:
        if self.byte() > 1:
            raise NotASkill("it uses a newer kind of name than this version can read")
        name = str(self.sized(), "utf-8", "replace")
        if not name.isprintable():
            raise NotASkill("it is damaged")
        return name

    def _skip_type(self) -> None:
        sort = self.byte()
        bound = self.byte() if sort in (_CORE, _VALUE, _TYPE) else None
        is_fresh_resource = sort == _TYPE and bound == 1
        if not is_fresh_resource:
            self.number()


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Descriptor(BaseModel, frozen=True):
    media_type: str = Field(alias="mediaType")
    # Checked strictly, since it becomes part of a URL and of a file's name.
    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    size: NonNegativeInt

    @classmethod
    def of(cls, media_type: str, content: bytes) -> Self:
        return cls(mediaType=media_type, digest=digest_of(content), size=len(content))

    @property
    def fields(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


class ManifestFields(BaseModel):
    media_type: str = Field(MANIFEST, alias="mediaType")
    config: Descriptor
    layers: list[Descriptor]


@dataclass(frozen=True)
class Manifest:
    digest: str
    config: Descriptor
    layer: Descriptor
    media_type: str
    content: bytes = field(repr=False)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            listing = ManifestFields.model_validate_json(content)
        except ValidationError:
            raise NotASkill("its manifest is not that of a single artifact") from None
        layers = [layer for layer in listing.layers if layer.media_type.endswith("wasm")]
        is_image = listing.config.media_type.endswith(("image.config.v1+json", "image.v1+json"))
        # `oras push FILE` labels its one layer as a tar archive, though it holds the file itself.
        if not layers and (is_image or len(listing.layers) != 1):
            raise NotASkill(f"it has no layer of the type {LAYER}")
        layer = (layers or listing.layers)[0]
        return cls(digest_of(content), listing.config, layer, listing.media_type, content)


class Metadata(BaseModel, frozen=True):
    description: str | None = None
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None


class SkillFacts(BaseModel, frozen=True):
    """What is known of a skill without running it. Its config blob repeats this, so that a
    published one need not be downloaded."""

    component: ComponentInterface
    metadata: Metadata | None = None
    """A component from another builder, or from an earlier one, does not state it."""
    scorecard: tuning.Scorecard | None = None

    @classmethod
    def of_component(cls, content: bytes) -> Self:
        """Raises `NotASkill`."""
        component = read_component(content)
        try:
            stated = wasm.custom_sections(content, METADATA_SECTION).get("")
            metadata = Metadata.model_validate_json(stated) if stated else None
            scorecard = tuning.scorecard_of(tuning.embedded(content))
        except (ValidationError, wasm.Malformed):
            raise NotASkill("it is damaged") from None
        except tuning.BadTuning as error:
            raise NotASkill(f"its tuning cannot be used, as {error}") from None
        return cls(component=component, metadata=metadata, scorecard=scorecard)

    @classmethod
    def of_config(cls, config: bytes) -> Self | None:
        """Tools that know nothing of Wasm write a config without them."""
        try:
            return cls.model_validate_json(config)
        except ValidationError:
            return None


@dataclass(frozen=True)
class Artifact:
    """The three documents of a published skill."""

    facts: SkillFacts
    layer: bytes
    config: bytes
    manifest: bytes

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Raises `NotASkill` or `OSError`."""
        layer = path.read_bytes()
        facts = SkillFacts.of_component(layer)
        component = facts.component
        stated = facts.model_dump(mode="json", exclude={"component"})
        descriptor = Descriptor.of(LAYER, layer)
        config = compact(
            created=_CREATED,
            author=None,
            architecture="wasm",
            os="wasip2",
            layerDigests=[descriptor.digest],
            component={"exports": component.exports, "imports": component.imports, "target": None},
            **{key: value for key, value in stated.items() if value},
        )
        manifest = compact(
            schemaVersion=2,
            mediaType=MANIFEST,
            config=Descriptor.of(CONFIG, config).fields,
            layers=[descriptor.fields],
        )
        return cls(facts, layer, config, manifest)


def compact(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()
