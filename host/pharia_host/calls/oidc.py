"""Checks the tokens of an OpenID Connect provider, against keys that it publishes and rotates."""

import asyncio
import json
import logging
import math
import re
import time
from contextlib import suppress
from typing import Any

import httpx2
import jwt

from pharia_skill import http_clients

from ..config.settings import OidcSettings, Settings
from ..errors import Unauthorized, Unavailable
from ..tasks import FaultLog, Once, Tasks
from .access import Access, authenticate, bearer, own_token, user_access

log = logging.getLogger(__name__)

# In seconds: how long keys are used without asking again, and how long while the provider is down.
FRESH, USABLE = 300, 3600
PAUSE = 5
"""The least time between two fetches, whatever tokens come in."""
_TIMEOUT = 5
_KNOWN_DOWN = 60
_CLOCK_SKEW = 5
_LARGEST_DOCUMENT = 1 << 20
_JWT = re.compile(r"ey[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
# With a shared secret, whoever can check a token could also make one.
_ALGORITHMS = (
    "EdDSA",
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
)
_FAULTS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "it has expired",
    jwt.ImmatureSignatureError: "it is not valid yet",
    jwt.InvalidAudienceError: "its `aud` is not this host's `audience`",
}

Key = tuple[dict[str, Any], jwt.PyJWK]
"""As it was published, and ready for use."""


class Authenticator:
    """Tells who is calling: one of the host's own tokens, or a user."""

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._providers: dict[str, _Provider] = {}

    async def close(self) -> None:
        await self._tasks.close()

    def expire_keys(self) -> None:
        """So that a reload makes a withdrawn key stop working at once."""
        for provider in self._providers.values():
            provider.fresh_until = -math.inf

    async def authenticate(self, settings: Settings, authorization: str | None) -> Access:
        oidc, token = settings.access.oidc, bearer(authorization)
        if oidc is None or not _JWT.fullmatch(token) or own_token(settings, token):
            return authenticate(settings, authorization)
        return user_access(settings, oidc, await self._verified(oidc, token))

    async def _verified(self, oidc: OidcSettings, token: str) -> dict[str, Any]:
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise _refused("it is malformed") from None
        algorithm, key_id = map(unverified["header"].get, ("alg", "kid"))
        if unverified["payload"].get("iss") != oidc.issuer:
            raise _refused(f"its `iss` is not {oidc.issuer}")
        if algorithm not in _ALGORITHMS:
            raise _refused("it is not signed with a public-key algorithm, such as RS256")
        if (provider := self._providers.get(oidc.issuer)) is None:
            provider = self._providers[oidc.issuer] = _Provider(oidc.issuer, self._tasks)
        keys = _fitting(await provider.keys(), algorithm, key_id)
        claims = _decode(token, keys, algorithm, oidc)
        if claims is None and not (key_id and keys):
            keys = _fitting(await provider.newest_keys(), algorithm, key_id)
            claims = _decode(token, keys, algorithm, oidc)
        if claims is None:
            raise _refused("none of the provider's keys has signed it")
        return claims


def _fitting(keys: list[Key], algorithm: str, key_id: str | None) -> list[jwt.PyJWK]:
    return [
        key
        for published, key in keys
        if key_id in (None, key.key_id) and published.get("alg", algorithm) == algorithm
    ]


def _decode(
    token: str, keys: list[jwt.PyJWK], algorithm: str, oidc: OidcSettings
) -> dict[str, Any] | None:
    """The token's claims, or `None` if none of `keys` has signed it."""
    for key in keys:
        try:
            return jwt.decode(
                token,
                key.key,
                [algorithm],
                {"require": ["exp", "iss", "aud"], "verify_iat": False},
                audience=oidc.audience,
                issuer=oidc.issuer,
                leeway=_CLOCK_SKEW,
            )
        except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
            continue  # The last two are for a key of another type.
        except jwt.MissingRequiredClaimError as error:
            raise _refused(f"it has no `{error.claim}`") from None
        except jwt.PyJWTError as error:
            raise _refused(_FAULTS.get(type(error), "it is malformed")) from None
    return None


def _refused(cause: str) -> Unauthorized:
    return Unauthorized(f"The token is refused, since {cause}. Sign in again for a new one.")


class _Provider:
    """Its keys. All who need newer ones wait for the same fetch."""

    def __init__(self, issuer: str, tasks: Tasks) -> None:
        self._issuer = issuer
        self._keys: list[Key] = []
        self.fresh_until = self._usable_until = self._next_fetch = -math.inf
        self._fetches: Once[None] = Once(tasks, keep=False)
        self._fault = FaultLog(log)

    async def keys(self) -> list[Key]:
        if (now := time.monotonic()) < self.fresh_until:
            return self._keys
        if self._fault.message and now < min(self._usable_until, self._next_fetch + _KNOWN_DOWN):
            # Nobody waits for a provider that was down a moment ago.
            self._fetches.start(None, self._refresh)
            return self._keys
        try:
            return await self.newest_keys()
        except Unavailable:
            if time.monotonic() < self._usable_until:
                return self._keys
            raise

    async def newest_keys(self) -> list[Key]:
        if not (self._fault.message and time.monotonic() < self._next_fetch):
            await self._fetches.get(None, self._refresh)
        if self._fault.message:
            raise Unavailable(f"{self._fault.message} Try again shortly.")
        return self._keys

    async def _refresh(self) -> None:
        await asyncio.sleep(max(0, self._next_fetch - time.monotonic()))
        try:
            async with asyncio.timeout(_TIMEOUT):
                self._keys = await _fetch_keys(self._issuer)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            self._failed(http_clients.explain(error))
        except TimeoutError:
            self._failed("it did not answer in time")
        except _Unusable as error:
            self._failed(str(error))
        else:
            now = time.monotonic()
            self.fresh_until, self._usable_until = now + FRESH, now + USABLE
            self._fault.clear(f"The provider {self._issuer} answers again.")
        finally:
            self._next_fetch = time.monotonic() + PAUSE

    def _failed(self, cause: str) -> None:
        self._fault.report(f"The keys of the provider {self._issuer} cannot be fetched: {cause}.")


class _Unusable(Exception):
    pass


async def _fetch_keys(issuer: str) -> list[Key]:
    # Making a client reads the system's certificates.
    async with await asyncio.to_thread(http_clients.async_client) as client:
        found = await _get(client, f"{issuer.removesuffix('/')}/.well-known/openid-configuration")
        if found.get("issuer") != issuer:
            raise _Unusable(f"it calls itself {str(found.get('issuer'))[:200]!r}")
        url = str(found.get("jwks_uri"))
        plain = url.startswith("http://") and issuer.startswith("http://")
        if not (url.startswith("https://") or (plain and http_clients.is_this_machine(url))):
            raise _Unusable("its `jwks_uri` is no https:// address")
        published = (await _get(client, url)).get("keys")
    if not isinstance(published, list):
        raise _Unusable("its `jwks_uri` gives no list of keys")
    keys = []
    for key in published:
        # Providers also publish keys for encryption, and of kinds that are unknown here.
        with suppress(jwt.PyJWTError, AttributeError, LookupError, TypeError, ValueError):
            if key.get("use", "sig") == "sig" and key["kty"] != "oct":
                keys.append((key, jwt.PyJWK(key)))
    return keys


async def _get(client: http_clients.AsyncClient, url: str) -> dict[str, Any]:
    body = b""
    async with client.stream("GET", url) as response:
        if response.status_code != 200:
            raise _Unusable(f"{response.url.path} has the status {response.status_code}")
        async for part in response.aiter_bytes():
            if len(body := body + part) > _LARGEST_DOCUMENT:
                raise _Unusable(f"{response.url.path} is over 1 MiB")
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict):
            return document
    raise _Unusable(f"{response.url.path} is no JSON object")
