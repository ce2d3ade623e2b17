"""The OCI distribution protocol, as far as skills need it."""

import hashlib
import io
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import httpx2
from pydantic import BaseModel, ValidationError

from ..disk import atomic_write
from . import RegistryError, signatures
from .artifact import (
    MANIFEST,
    Artifact,
    Descriptor,
    Manifest,
    ManifestFields,
    NotASkill,
    SkillFacts,
    compact,
    digest_of,
)
from .credentials import Credentials
from .reference import Reference
from .session import RegistrySession, Request, read_document

Progress = Callable[[int], None]
"""Told how many of the component's bytes have been moved so far."""

_INDEX = "application/vnd.oci.image.index.v1+json"
_EMPTY = b"{}"
# Other kinds are asked for too, so that they are refused by name rather than reported missing.
_ACCEPT = {
    "Accept": ", ".join(
        [
            MANIFEST,
            _INDEX,
            "application/vnd.docker.distribution.manifest.v2+json",
            "application/vnd.docker.distribution.manifest.list.v2+json",
        ]
    )
}
_PIECE = 1 << 18
_MAX_CONFIG = 4 << 20
_MAX_BUNDLE = 64 << 10
_MAX_REFERRERS = 100
_DOWNLOAD_SECONDS = 30
# A registry hashes and moves a blob before it answers.
_UPLOAD_SECONDS = 120


def _unwatched(done: int) -> None:
    pass


@dataclass(frozen=True)
class Tagged:
    """The digests of the manifests that a tag names now, and named before."""

    digest: str
    before: str | None


class _Index(BaseModel):
    manifests: list[dict[str, Any]] | None = None


class Registry:
    """One registry. Without `credentials`, a login in Docker's config is used if one is needed.

    Every method raises `RegistryError`.
    """

    def __init__(
        self, host: str, credentials: Credentials | None = None, *, plain_http: bool = False
    ) -> None:
        self._session = RegistrySession(host, credentials, plain_http)

    async def aclose(self) -> None:
        await self._session.close()

    async def resolve(self, reference: Reference, known: Manifest | None = None) -> Manifest:
        """What `reference` points at now. If that is still `known`, nothing is downloaded."""
        url, scope = _manifest_url(reference), _scope(reference)
        if known is not None and known.digest == reference.digest:
            return known
        if known is not None and reference.digest is None:
            async with self._session.open(Request("HEAD", url, _ACCEPT), scope) as response:
                if response.is_success and _stated_digest(response) == known.digest:
                    return known
        async with self._session.open(Request("GET", url, _ACCEPT), scope) as response:
            if response.status_code == 404:
                version = "digest" if reference.digest else "tag"
                raise RegistryError(f"{reference} does not exist: check its name and {version}.")
            await self._expect_success(response, f"asked for {reference}")
            content = await read_document(response)
        if {reference.digest, _stated_digest(response)} - {None, digest_of(content)}:
            raise RegistryError(f"The manifest of {reference} does not match its digest.")
        try:
            return Manifest.parse(content)
        except NotASkill as error:
            raise RegistryError(f"{reference} is no skill: {error}.") from None

    async def facts(self, reference: Reference, manifest: Manifest) -> SkillFacts | None:
        """What the skill's config says of it, if anything."""
        if manifest.config.size > _MAX_CONFIG:
            raise RegistryError(f"The config of {reference} has more than 4 MiB.")
        return SkillFacts.of_config(await self._blob(reference, manifest.config))

    async def signature(
        self, reference: Reference, manifest: Manifest, keys: Sequence[signatures.PublicKey]
    ) -> bytes | None:
        """A bundle which shows that one of the keys signed the manifest, if there is one."""
        listed = await self._listed(reference, _referrers_url(reference, manifest))
        if listed is None:
            listed = await self._listed(reference, _manifest_url(_index_tag(reference, manifest)))
        # The newest stand last.
        for entry in (listed or [])[::-1][:_MAX_REFERRERS]:
            try:
                referrer = replace(reference, digest=Descriptor.model_validate(entry).digest)
                content = await self._document(reference, _manifest_url(referrer))
                [layer] = ManifestFields.model_validate_json(content or b"").layers
            except ValueError:
                continue
            if layer.media_type == signatures.BUNDLE and layer.size <= _MAX_BUNDLE:
                bundle = await self._blob(reference, layer)
                if signatures.is_signed(bundle, manifest.digest, keys):
                    return bundle
        return None

    async def pull(
        self, reference: Reference, layer: Descriptor, path: Path, progress: Progress = _unwatched
    ) -> None:
        """Write the component to `path`, whole and verified or not at all."""
        try:
            with atomic_write(path) as file:
                await self._download(reference, layer, file, progress)
        except OSError as error:
            raise RegistryError(f"Cannot write {path}: {error.strerror}.") from None

    async def push(
        self,
        reference: Reference,
        artifact: Artifact,
        progress: Progress = _unwatched,
        key: signatures.PrivateKey | None = None,
    ) -> Tagged:
        """The tag moves only once all that it names is there, and is signed if there is a key."""
        await self._upload(reference, artifact.layer, progress)
        await self._upload(reference, artifact.config, _unwatched)
        manifest = Manifest.parse(artifact.manifest)
        if key is not None:
            await self.tag(replace(reference, digest=manifest.digest), manifest)
            if not await self.signature(reference, manifest, [key.public_key()]):
                await self._attach(reference, manifest, signatures.sign(key, manifest.digest))
        return await self.tag(reference, manifest)

    async def tag(self, reference: Reference, manifest: Manifest) -> Tagged:
        """Point a tag at a manifest whose blobs are in its repository."""
        url, scope = _manifest_url(reference), _scope(reference, "pull,push")
        async with self._session.open(Request("GET", url, _ACCEPT), scope) as response:
            before = digest_of(await read_document(response)) if response.is_success else None
        # A registry with immutable tags refuses even the manifest that it has.
        if before != manifest.digest:
            await self._put_manifest(reference, manifest.media_type, manifest.content)
        return Tagged(manifest.digest, before)

    async def _attach(self, reference: Reference, manifest: Manifest, bundle: bytes) -> None:
        """Store a signature as an artifact that refers to the manifest."""
        for blob in (_EMPTY, bundle):
            await self._upload(reference, blob, _unwatched)
        labels = {
            "artifactType": signatures.BUNDLE,
            "annotations": {
                "dev.sigstore.bundle.content": "dsse-envelope",
                "dev.sigstore.bundle.predicateType": signatures.PREDICATE,
            },
        }
        referrer = compact(
            schemaVersion=2,
            mediaType=MANIFEST,
            config=Descriptor.of("application/vnd.oci.empty.v1+json", _EMPTY).fields,
            layers=[Descriptor.of(signatures.BUNDLE, bundle).fields],
            subject=Descriptor.of(manifest.media_type, manifest.content).fields,
            **labels,
        )
        await self._put_manifest(replace(reference, digest=digest_of(referrer)), MANIFEST, referrer)
        if await self._listed(reference, _referrers_url(reference, manifest)) is None:
            # A registry that lists no referrers leaves that to its clients, under an agreed tag.
            tag = _index_tag(reference, manifest)
            listed = await self._listed(reference, _manifest_url(tag)) or []
            listed.append(Descriptor.of(MANIFEST, referrer).fields | labels)
            index = compact(schemaVersion=2, mediaType=_INDEX, manifests=listed)
            await self._put_manifest(tag, _INDEX, index)

    async def _listed(self, reference: Reference, url: str) -> list[dict[str, Any]] | None:
        """The entries of an index, or `None` if there is none."""
        if (content := await self._document(reference, url)) is None:
            return None
        try:
            return _Index.model_validate_json(content).manifests or []
        except ValidationError:
            raise RegistryError(f"The list of the signatures of {reference} is damaged.") from None

    async def _document(self, reference: Reference, url: str) -> bytes | None:
        async with self._session.open(Request("GET", url, _ACCEPT), _scope(reference)) as response:
            # The answers of registries that do not know the route for referrers.
            if response.status_code in (400, 404, 405, 406):
                return None
            await self._expect_success(response, f"asked for the signatures of {reference}")
            return await read_document(response)

    async def _put_manifest(self, reference: Reference, media_type: str, content: bytes) -> None:
        headers = {"Content-Type": media_type}
        put = Request("PUT", _manifest_url(reference), headers, content, _UPLOAD_SECONDS)
        await self._store(reference, put, digest_of(content))

    async def _blob(self, reference: Reference, blob: Descriptor) -> bytes:
        content = io.BytesIO()
        await self._download(reference, blob, content, _unwatched)
        return content.getvalue()

    async def _download(
        self, reference: Reference, blob: Descriptor, sink: BinaryIO, progress: Progress
    ) -> None:
        get = Request("GET", _blob_url(reference, blob.digest), timeout=_DOWNLOAD_SECONDS)
        hashed, done = hashlib.sha256(), 0
        async with self._session.open(get, _scope(reference)) as response:
            await self._expect_success(response, f"asked for the content of {reference}")
            async for piece in response.aiter_bytes():
                done += len(piece)
                if done > blob.size:
                    break
                hashed.update(piece)
                sink.write(piece)
                progress(done)
        if done != blob.size or f"sha256:{hashed.hexdigest()}" != blob.digest:
            raise RegistryError(f"The content of {reference} does not match its digest.")

    async def _upload(self, reference: Reference, blob: bytes, progress: Progress) -> None:
        digest, scope = digest_of(blob), _scope(reference, "pull,push")
        async with self._session.open(Request("HEAD", _blob_url(reference, digest)), scope) as head:
            if head.is_success:
                return
        begin = Request("POST", _blob_url(reference, "uploads/"))
        async with self._session.open(begin, scope) as response:
            if not response.is_success or "location" not in response.headers:
                raise await self._session.unexpected(response, f"asked to take {reference}")
            location = response.url.join(response.headers["location"])

        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(blob), _PIECE):
                yield blob[start : start + _PIECE]
                progress(min(start + _PIECE, len(blob)))

        # Appended as bytes, since the query may be signed and must not be encoded anew.
        query = b"&".join(filter(None, [location.query, f"digest={digest}".encode()]))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(blob))}
        put = Request("PUT", location.copy_with(query=query), headers, pieces, _UPLOAD_SECONDS)
        await self._store(reference, put, digest)

    async def _store(self, reference: Reference, put: Request, digest: str) -> None:
        async with self._session.open(put, _scope(reference, "pull,push")) as response:
            await self._expect_success(response, f"sent {reference}")
        if _stated_digest(response) not in (None, digest):
            raise RegistryError(f"What {reference} now holds does not match what was sent.")

    async def _expect_success(self, response: httpx2.Response, doing: str) -> None:
        if not response.is_success:
            raise await self._session.unexpected(response, doing)


def _manifest_url(reference: Reference) -> str:
    return f"/v2/{reference.repository}/manifests/{reference.digest or reference.tag}"


def _referrers_url(reference: Reference, manifest: Manifest) -> str:
    return f"/v2/{reference.repository}/referrers/{manifest.digest}"


def _index_tag(reference: Reference, manifest: Manifest) -> Reference:
    return replace(reference, tag=manifest.digest.replace(":", "-"), digest=None)


def _blob_url(reference: Reference, digest: str) -> str:
    return f"/v2/{reference.repository}/blobs/{digest}"


def _scope(reference: Reference, actions: str = "pull") -> str:
    return f"repository:{reference.repository}:{actions}"


def _stated_digest(response: httpx2.Response) -> str | None:
    stated: str = response.headers.get("docker-content-digest", "")
    return stated if stated.startswith("sha256:") else None
