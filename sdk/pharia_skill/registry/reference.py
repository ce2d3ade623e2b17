"""The address of a skill in a registry."""

import re
from dataclasses import dataclass
from typing import Self

from . import RegistryError

DIGEST = r"sha256:[0-9a-f]{64}"
_HOST = re.compile(r"(?:\[[0-9a-fA-F:]+\]|[A-Za-z0-9][\w.-]*)(?::(\d{1,5}))?", re.ASCII)
_PART = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


@dataclass(frozen=True)
class Reference:
    """`registry/repository:tag`. A `digest` is that of the manifest, and wins over the tag."""

    registry: str
    repository: str
    tag: str = "latest"
    digest: str | None = None

    def __post_init__(self) -> None:
        host = _HOST.fullmatch(self.registry)
        if host is None or int(host[1] or 0) > 65535:
            # Not quoted, since a common slip is `user:password@host`.
            raise RegistryError(
                "A registry is a host such as ghcr.io or localhost:5000, "
                "with no scheme or credentials."
            )
        for part in self.repository.split("/"):
            if not _PART.fullmatch(part):
                raise RegistryError(
                    f"'{part}' cannot be a name in a registry: use lower-case letters and digits, "
                    "with '-', '_' or '.' between them."
                )
        if not _TAG.fullmatch(self.tag):
            raise RegistryError(
                f"'{self.tag}' cannot be a tag: use up to 128 letters, digits, '_', '-' and '.'."
            )
        if self.digest is not None and not re.fullmatch(DIGEST, self.digest):
            raise RegistryError(f"'{self.digest}' is no digest: write sha256: and 64 hex digits.")

    @classmethod
    def join(cls, *parts: str, tag: str = "latest", digest: str | None = None) -> Self:
        """From a registry, any prefixes and a name. Slashes around each are dropped."""
        path = "/".join(filter(None, (part.strip("/") for part in parts)))
        registry, _, repository = path.partition("/")
        return cls(registry.lower(), repository, tag, digest)

    @classmethod
    def parse(cls, text: str, registry: str = "", repository: str = "") -> Self:
        """`[REGISTRY/REPOSITORY/]NAME[:TAG][@DIGEST]`. The arguments complete a short one."""
        if "://" in text or re.search(r"@.*/", text):
            raise RegistryError(
                "Write REGISTRY/REPOSITORY/NAME:TAG, with no scheme or credentials."
            )
        text, pinned, digest = text.partition("@")
        path, _, last = text.rpartition("/")
        name, tagged, tag = last.partition(":")
        first = path.partition("/")[0]
        if not ("." in first or ":" in first or first == "localhost"):
            if not registry:
                raise RegistryError(
                    f"'{text}' names no registry. Write REGISTRY/REPOSITORY/NAME:TAG, "
                    "or set SKILL_REGISTRY and SKILL_REPOSITORY."
                )
            path = f"{registry.strip('/')}/{(path or repository).strip('/')}"
        return cls.join(
            path, name, tag=tag if tagged else "latest", digest=digest if pinned else None
        )

    @property
    def name(self) -> str:
        return self.repository.rpartition("/")[2]

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}"
