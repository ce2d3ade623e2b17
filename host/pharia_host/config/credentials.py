"""Credentials in a server's settings, and how they are kept out of what it answers.

In such a setting, `${NAME}` stands for a variable of the host's environment.
"""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from html.entities import html5
from itertools import pairwise
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

REDACTED = "[redacted]"
CREDENTIAL = re.compile(
    r"auth(?!or(?!i[sz]))|key|token|secret|pass|pwd|pw$|cookie|session|signature|credential", re.I
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Words that only happen to hold `key` or `pass`. They are listed, since a rule would also let
# through names that are run together, such as KEYHEX or DBPASSPROD.
_ORDINARY_WORD = re.compile(
    r"(key(cloak|stone|board|word|space|note|frame|map|vault)|(mon|tur|hoc|hot|don)key"
    r"|pass(enger|age|ive|ed|ing)|(com|over|sur)pass)s?",
    re.I,
)
# Not X-Session-Timeout or TOKEN_VERSION, whose short values turn up in ordinary data.
_ENDS_AS_CREDENTIAL = re.compile(rf"({CREDENTIAL.pattern})(word|ori[sz]ation|s)?$", re.I)
# Not --no-auth, which takes no value, nor --sort-key.
_TAKES_A_CREDENTIAL = re.compile(r"((api|access|secret)[-_]?key|token|secret|password)$", re.I)
# In URLs of these schemes, a user with no password is a name such as `postgres`, and never a key.
_USER_IS_A_NAME = re.compile(r"postgres|mysql|mariadb|mongodb|ssh", re.I)
_NAMES_AN_ACCOUNT = re.compile(r"tenant|account|project|(\b|_)(org|id)(\b|_)", re.I)
_GENERATED = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.I)
# A shorter secret is found only as a whole word, as it would match parts of others by chance.
_SHORT = 8
_WORD_BEGINS = r"(?:(?<![^\W_])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt])|(?<=\\u[0-9A-Fa-f]{4}))"
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+')
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class Redactor:
    """Services quote the key that they refuse, and some echo the whole request."""

    def __init__(self, secrets: Iterable[str]) -> None:
        found = {secret.strip() for secret in secrets} - {""}
        long = (secret.encode(errors="replace") for secret in found if len(secret) >= _SHORT)
        found |= {base64.b64encode(secret).decode().rstrip("=") for secret in long}
        # Each has a quick pattern and an exact one. The longest first, as it may hold another.
        self._patterns = []
        for secret in sorted(found, key=len, reverse=True):
            spelled = "".join(map(_spellings, secret))
            exact = rf"{_WORD_BEGINS}{spelled}(?![^\W_])" if len(secret) < _SHORT else spelled
            self._patterns.append((re.compile(spelled), re.compile(exact)))

    @classmethod
    def of(cls, url: str, named: Mapping[str, str], arguments: Sequence[str] = ()) -> Self:
        """For a server's URL, its headers or environment with their `${NAME}`s, and its command."""
        secrets = [*_in_url(url), *_in_arguments(arguments)]
        for name, written in named.items():
            secrets += _in_setting(name, written)
        return cls(secrets)

    def text(self, text: str) -> str:
        """JSON, or JSON Lines, stays valid."""
        if not any(quick.search(text) for quick, _ in self._patterns):
            return text
        return _JSON_VALUE.sub(self._value, text) if _is_json(text) else self._plain(text)

    def content(self, content: bytes) -> bytes:
        if not self._patterns:
            return content
        return self.text(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _value(self, found: re.Match[str]) -> str:
        value = json.loads(found[0]) if found[0].startswith('"') else found[0]
        redacted = self._plain(value)
        return found[0] if redacted == value else json.dumps(redacted)

    def _plain(self, text: str) -> str:
        for quick, exact in self._patterns:
            text = exact.sub(REDACTED, text) if quick.search(text) else text
        return text


def _in_url(written: str) -> Iterator[str]:
    yield from _variables(written)
    with suppress(KeyError):
        address, _, query = expand(written).partition("?")
        login = re.match(r"([\w+.:-]+)://([^/]*)@", address)
        if login and (":" in login[2] or not _USER_IS_A_NAME.search(login[1])):
            yield from _login(unquote(login[2]))
        yield from (value for name, value in parse_qsl(query) if _is_credential(name, value))


def _in_setting(name: str, written: str) -> Iterator[str]:
    yield from _variables(written)
    with suppress(KeyError):
        value = expand(written).strip()
        scheme, _, key = value.rpartition(" ")
        if "://" in value:
            yield from _in_url(written)
        elif _is_credential(name, key):
            # Without a scheme such as "Bearer", which a service may leave out when it quotes a key.
            yield from (value, key) if not scheme.isalpha() else (key,)
            pairs = re.findall(r'([\w.-]+)="?([^=;,"\s][^;,"\s]*)', value)
            yield from (v for k, v in pairs if _is_credential(k, v) or _GENERATED.search(v))
            if scheme.lower() == "basic":
                with suppress(ValueError):
                    yield from _login(base64.b64decode(key).decode())
            # Such as ${USER}:${PW}, where no name tells which of them is the secret.
            names = variables_in(written)
            if not any(CREDENTIAL.search(_telling(variable)) for variable in names):
                yield from (os.environ[variable].rpartition(" ")[2] for variable in names[-1:])


def _in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """The value of a flag such as `--api-key`, the login or key in a URL, and a header's."""
    for before, argument in pairwise(["", *arguments]):
        is_flag = argument.startswith("-")
        flag, _, value = argument.partition("=") if is_flag else (before, "", argument)
        if "://" in value:
            yield from _in_url(value)
        elif flag.startswith("-") and _TAKES_A_CREDENTIAL.search(flag):
            yield value
        elif header := re.fullmatch(r"([\w-]+):(.+)", value):
            yield from _in_setting(header[1], header[2])


def _variables(written: str) -> Iterator[str]:
    """Those that are named as credentials, or look generated, like the end of a webhook's URL."""
    for name in variables_in(written):
        value = os.environ.get(name, "").strip()
        if "://" in value:
            yield from filter(_GENERATED.search, re.split("[/?&=]", value)[3:])
        elif _is_credential(name, value):
            yield value.rpartition(" ")[2] if re.match(r"(?i)(bearer|basic) ", value) else value
        elif _GENERATED.search(value) and not _NAMES_AN_ACCOUNT.search(name):
            yield value


def _is_credential(name: str, value: str) -> bool:
    pattern = _ENDS_AS_CREDENTIAL if len(value) < _SHORT else CREDENTIAL
    # A generated value gets no benefit of the doubt, unless it is named as an ID.
    generated = _GENERATED.search(value) and not _NAMES_AN_ACCOUNT.search(name)
    return bool(pattern.search(name if generated else _telling(name)))


def _telling(name: str) -> str:
    """The name with a blank for each word that says nothing of a credential."""
    return _WORD.sub(lambda word: " " if _ORDINARY_WORD.fullmatch(word[0]) else word[0], name)


def _login(pair: str) -> tuple[str, str]:
    """Some services take a key as the user, with no password."""
    user, _, password = pair.partition(":")
    return pair, password or user


def _spellings(character: str) -> str:
    """As it is, and as URLs, JSON, string literals and HTML escape it, also twice over."""
    if character.isascii() and character.isalnum():
        return character
    code, ampersand = ord(character), r"(?:&|\\{1,4}u0026|%26)(?:amp;)?"
    names = [name for name, text in html5.items() if text == character and name.endswith(";")]
    ways = [
        quote(character, safe="", errors="replace").replace("%", "%(?:25)?")
        if code > 127
        else f"%(?:25)?{code:02x}",
        rf"\\{{1,4}}(?:u{code:04x}|x{code:02x})",
        rf"{ampersand}(?:{'|'.join([f'#0*{code};', f'#x0*{code:x};', *names])})",
        rf"\\{{0,7}}{re.escape(character)}",
        *([r"\+"] if character == " " else []),
    ]
    return f"(?i:{'|'.join(ways)})"


def _is_json(text: str) -> bool:
    for parts in ([text], text.split("\n")):
        with suppress(ValueError, RecursionError):
            for part in filter(str.strip, parts):
                json.loads(part.removeprefix("\ufeff"))
            return True
    return False


def variables_in(text: str) -> list[str]:
    return _VARIABLE.findall(text)


def expand(text: str) -> str:
    """Raises `KeyError` with the name of a variable that is not set."""
    return _VARIABLE.sub(lambda match: os.environ[match[1]], text)


def without_secrets(url: str) -> str:
    """A URL as logs and errors show it, with no login and no query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
