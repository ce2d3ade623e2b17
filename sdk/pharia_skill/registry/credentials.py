"""Who we are to a registry, and the logins that `docker login` has saved."""

import base64
import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from . import RegistryError

DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"
_HELPER_SECONDS = 20

IDENTITY_TOKEN = "<token>"
"""Docker's user name for a secret that is an OAuth refresh token."""


@dataclass(frozen=True)
class Credentials:
    """Without a user, the secret is a bearer token that the registry takes as it is."""

    user: str | None
    secret: str = field(repr=False)

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


class _Login(BaseModel):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _DockerConfig(BaseModel):
    auths: dict[str, _Login] = {}
    helpers: dict[str, str] = Field(default={}, alias="credHelpers")
    store: str = Field(default="", alias="credsStore")


def docker_login(registry: str) -> Credentials | None:
    """The login for `registry` in Docker's config or its credential helper. This blocks."""
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    try:
        config = _DockerConfig.model_validate_json(path.read_bytes())
    except OSError:
        return None
    except ValidationError:
        raise RegistryError(f"{path} is not a valid Docker config, so it gives no login.") from None
    server = _DOCKER_HUB_LOGIN if registry in DOCKER_HUB else registry
    helper = config.helpers.get(registry) or config.helpers.get(server) or config.store
    if helper and (found := _ask_helper(helper, server)):
        return found
    for address, login in config.auths.items():
        if _host(address) == _host(server):
            try:
                return _credentials(login)
            except ValueError:
                raise RegistryError(f"The login for {registry} in {path} is damaged.") from None
    return None


def _host(address: str) -> str:
    return address.rpartition("://")[2].partition("/")[0].lower()


def _credentials(login: _Login) -> Credentials | None:
    if login.registrytoken:
        return Credentials(None, login.registrytoken)
    if login.identitytoken:
        return Credentials(IDENTITY_TOKEN, login.identitytoken)
    if login.auth:
        user, password = base64.b64decode(login.auth).decode().split(":", 1)
        return Credentials(user, password)
    return Credentials(login.username, login.password) if login.username else None


def _ask_helper(helper: str, server: str) -> Credentials | None:
    """A helper that is missing or has no login leaves us anonymous, which may well be enough."""
    try:
        answer = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=server.encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            check=True,
        )
        login = json.loads(answer.stdout)
        return Credentials(login["Username"], login["Secret"]) if login["Secret"] else None
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        return None
