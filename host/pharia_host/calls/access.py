"""Who is calling, and which namespaces, models and documents they may use."""

import hmac
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pharia_skill.csi import User
from pharia_skill.loopback import is_loopback

from ..config.namespaces import TEST_NAMESPACE, joke_model
from ..config.section import split_address
from ..config.settings import USES, OidcSettings, Role, Settings, Token, Use
from ..errors import Forbidden, InvalidRequest, Unauthorized

log = logging.getLogger(__name__)

_LONGEST_ID = 255  # OpenID Connect's limit for `sub`.


@dataclass(frozen=True)
class Grant:
    """The names that may be used: by default none, and with `None` all."""

    names: frozenset[str] | None = frozenset()

    @classmethod
    def union(cls, lists: list[list[str] | None]) -> Self:
        return cls(None if None in lists else frozenset(n for names in lists for n in names or ()))

    def __contains__(self, name: str) -> bool:
        return self.names is None or name in self.names


@dataclass(frozen=True)
class Grants:
    """The models and documents of `namespace`, whose name also keeps its KV cache apart."""

    namespace: str = ""
    models: Grant = Grant()
    document_namespaces: Grant = Grant()

    @classmethod
    def everything(cls, namespace: str = "") -> Self:
        return cls(namespace, Grant(None), Grant(None))

    @classmethod
    def of(cls, settings: Settings, namespaces: Iterable[str]) -> Self:
        """All that any of these namespaces may use. One that is not configured adds nothing."""
        names = sorted(namespaces)
        found = [settings.namespaces[name] for name in names if name in settings.namespaces]
        models = [namespace.models for namespace in found]
        if TEST_NAMESPACE in names and TEST_NAMESPACE not in settings.namespaces:
            models.append([joke_model(settings.models)])
        documents = [_documents(settings, name) for name in names if name in settings.namespaces]
        return cls("+".join(names), Grant.union(models), Grant.union(documents))

    @classmethod
    def local(cls, settings: Settings) -> Self:
        """For a skill that its author runs with no server, and perhaps with no config.toml."""
        if "local" in settings.namespaces:
            return cls.of(settings, ["local"])
        return cls.everything("local")

    def require_model(self, alias: str) -> None:
        self._require(self.models, alias, "Model", "models")

    def require_documents(self, namespace: str) -> None:
        grant = self.document_namespaces
        self._require(grant, namespace, "Document namespace", "document-namespaces")

    def _require(self, grant: Grant, name: str, what: str, key: str) -> None:
        if name not in grant:
            table = "NAME" if "+" in self.namespace else self.namespace
            raise Forbidden(
                f"{what} '{name}' is not granted to namespace '{self.namespace}' "
                f"(granted: {', '.join(sorted(grant.names or ())) or 'none'}). "
                f"The operator can add it to `{key}` in [namespaces.{table}]."
            )


def _documents(settings: Settings, namespace: str) -> list[str] | None:
    """On a host with tokens, a namespace reads only its own documents unless it lists others."""
    listed = settings.namespaces[namespace].document_namespaces
    if listed is None:
        return [namespace] if settings.access.knows_callers else None
    return None if "*" in listed else listed


@dataclass(frozen=True)
class Access:
    """The rights of one caller."""

    namespaces: Grant
    grants: Grants
    allow: frozenset[Use]
    admin: bool = False
    token: str | None = None
    """The caller's name, if they showed a token: that of the token, or `ISSUER#ID` for a user."""
    user: User | None = None
    claims: Mapping[str, Any] = field(default_factory=dict)
    """Those of a user's token that the settings name."""
    address: str | None = None
    """Where the request came from."""

    @property
    def identity(self) -> dict[str, Any]:
        """Who this is, as JSON that holds no secret. `restore` reads it."""
        who = {"claims": dict(self.claims)} if self.user else {"token": self.token}
        return {**who, "address": self.address}

    def visible(self, skills: list[str]) -> list[str]:
        """Those of the `namespace/name` paths that the caller may run."""
        return [path for path in skills if path.partition("/")[0] in self.namespaces]

    def require(self, use: Use) -> None:
        if self.user and self.namespaces == Grant():
            raise Forbidden(
                f"The user '{self.user.id}' has signed in, but no role gives them a namespace. "
                "The operator can add one as [access.oidc.roles.NAME]."
            )
        if use not in self.allow:
            table = "oidc" if self.user else f"tokens.{self.token}"
            raise Forbidden(
                f"This token may not use {use} (it may use: "
                f"{', '.join(sorted(self.allow)) or 'nothing'}). "
                f'The operator can add "{use}" to `allow` in [access.{table}].'
            )

    def require_namespace(self, namespace: str) -> None:
        if namespace not in self.namespaces:
            raise Forbidden(f"This token is not for namespace '{namespace}'.")

    def require_admin(self) -> None:
        if not self.admin:
            raise Forbidden("This needs an admin token (`admin = true` in [access.tokens.NAME]).")

    def grants_in(self, settings: Settings, namespace: str | None) -> Grants:
        """Those of `namespace`, or with `None` all that the token may use."""
        if namespace is not None:
            self.require_namespace(namespace)
            return Grants.of(settings, [namespace])
        if self.namespaces == Grant():
            raise Forbidden(
                f"The token '{self.token}' is not granted anything, since none of its "
                "`namespaces` is configured on this host."
            )
        return self.grants


def authenticate(settings: Settings, authorization: str | None) -> Access:
    """For all but users, whose tokens `oidc` checks."""
    if access := own_token(settings, bearer(authorization)):
        return access
    # Clients such as OpenAI's always send a key, so one is ignored where none is needed.
    if not settings.access.knows_callers:
        admin = settings.loopback and not settings.access.allowed_hosts
        return Access(Grant(None), Grants.everything(), USES, admin)
    if settings.access.no_auth:
        return Access(Grant(None), Grants.everything(), USES)
    if not authorization:
        raise Unauthorized("This host needs a token: send `Authorization: Bearer TOKEN`.")
    users = " A user's token must be a signed JWT." if settings.access.oidc else ""
    raise Forbidden(f"This host does not know that token.{users}")


def own_token(settings: Settings, secret: str) -> Access | None:
    for name, token in settings.access.tokens.items():
        if hmac.compare_digest(secret.encode(), token.secret.get_secret_value().encode()):
            return _access_of(name, [token], token.allow, settings)
    return None


def bearer(authorization: str | None) -> str:
    scheme, _, secret = (authorization or "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def restore(settings: Settings, identity: Mapping[str, Any]) -> Access:
    """What an `Access.identity` may do under today's settings. Raises `Forbidden` if it is gone."""
    oidc, name = settings.access.oidc, identity.get("token")
    if claims := identity.get("claims"):
        if not (oidc and oidc.issuer == claims["iss"] and oidc.id_claim in claims):
            raise Forbidden(f"This host no longer accepts that user of {claims['iss']}.")
        access = user_access(settings, oidc, claims)
    elif name is not None:
        if (token := settings.access.tokens.get(name)) is None:
            raise Forbidden(f"The token '{name}' has been withdrawn.")
        access = _access_of(name, [token], token.allow, settings)
    elif settings.access.knows_callers and not settings.access.no_auth:
        raise Forbidden("This host now needs a token, and the request came with none.")
    else:
        access = authenticate(settings, None)
    return replace(access, address=identity.get("address"))


def user_access(settings: Settings, oidc: OidcSettings, verified: Mapping[str, Any]) -> Access:
    """The rights that the claims of a user's token give. With no role, there are none."""
    named = {name for role in oidc.roles.values() for name in role.claims}
    named |= {"iss", oidc.id_claim, oidc.groups_claim}
    claims = {name: value for name in named if (value := _claim(verified, name)) is not None}
    id = claims.get(oidc.id_claim)
    if not (isinstance(id, str) and id.isprintable() and 0 < len(id) <= _LONGEST_ID):
        raise Unauthorized(f"The token has no claim '{oidc.id_claim}' that can name its user.")
    roles = [
        role
        for role in oidc.roles.values()
        if all(value in _values(claims.get(name)) for name, value in role.claims.items())
    ]
    allow = oidc.allow if roles else []
    if any(role.admin for role in roles):
        allow = [*allow, *Token.model_fields["allow"].default]
    groups = [group for group in _values(claims.get(oidc.groups_claim)) if isinstance(group, str)]
    access = _access_of(f"{oidc.issuer}#{id}", roles, allow, settings)
    return replace(access, user=User(id, groups), claims=claims)


def _claim(claims: Any, name: str) -> Any:
    """A name may hold dots, as a URL does. Otherwise dots lead into objects."""
    if name in claims:
        return claims[name]
    outer, _, rest = name.partition(".")
    return _claim(claims[outer], rest) if isinstance(claims.get(outer), dict) else None


def _values(claim: Any) -> list[Any]:
    return claim if isinstance(claim, list) else [claim]


def _access_of(
    name: str, rights: Sequence[Token | Role], allow: Iterable[Use], settings: Settings
) -> Access:
    if any(each.admin for each in rights):
        return Access(Grant(None), Grants.everything(), frozenset(allow), admin=True, token=name)
    namespaces = _configured(settings) & {name for each in rights for name in each.namespaces}
    return Access(Grant(namespaces), Grants.of(settings, namespaces), frozenset(allow), token=name)


def _configured(settings: Settings) -> frozenset[str]:
    return frozenset([*settings.namespaces, TEST_NAMESPACE])


def warn_of_unknown_namespaces(settings: Settings) -> None:
    """Not a refusal: removing one team's namespace must not keep the host from serving the rest."""
    configured = _configured(settings)
    roles = settings.access.oidc.roles if settings.access.oidc else {}
    named: list[tuple[str, Token | Role]] = [*settings.access.tokens.items(), *roles.items()]
    for name, rights in named:
        kind = "role" if isinstance(rights, Role) else "token"
        for namespace in sorted(set(rights.namespaces) - configured):
            log.warning(
                "The %s '%s' lists the namespace '%s', which is not configured and so grants "
                "nothing (there are: %s). Correct the name, or add [namespaces.%s].",
                *(kind, name, namespace, ", ".join(sorted(configured)), namespace),
            )


def check_exposure(settings: Settings) -> None:
    """Refuse to start a host that others can reach, unless the operator said who may use it."""
    if settings.access.knows_callers or settings.access.no_auth:
        return
    exposed = {
        f"The address {settings.bind}": not settings.loopback,
        f"metrics-address {settings.metrics_address}": not metrics_are_local(settings),
        "access.allowed-hosts": bool(settings.access.allowed_hosts),
    }
    for what, is_exposed in exposed.items():
        if is_exposed:
            raise InvalidRequest(
                f"{what} opens the host to other machines, and no token is set. "
                "Add [access.tokens.NAME] to config.toml, or let everyone in with --no-auth."
            )


def metrics_are_local(settings: Settings) -> bool:
    return not settings.metrics_address or is_loopback(split_address(settings.metrics_address)[0])
