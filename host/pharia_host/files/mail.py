"""An e-mail: its headers and its text on the first page, and then the pages of its attachments."""

import binascii
import email.policy
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.headerregistry import AddressHeader
from email.message import EmailMessage
from email.parser import BytesFeedParser
from typing import Any, cast

from pharia_skill.csi.document_index import Text

from .office import MB
from .text import FileContent, Unreadable

_HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_DEEPEST = 5
_MOST_ATTACHMENTS = 100
_MOST_CHARACTERS = 20_000_000
_SIGNATURES = ("pkcs7-signature", "x-pkcs7-signature", "pgp-signature")
_ENCRYPTED = ("encrypted", "pkcs7-mime", "x-pkcs7-mime")

Reader = Callable[[str, bytes, str, str | None], FileContent]
"""Reads any other file, given its name, its data, its media type and its encoding."""


def read_mail(data: bytes, read: Reader) -> FileContent:
    try:
        message = _parsed(data)
        mail = _Mail(read)
        pages = mail.pages(message, 0)
        metadata: dict[str, Any] = {
            name.lower(): _header(message, name)
            for name in ("From", "To", "Subject")
            if message[name]
        }
        if sent := getattr(message["Date"], "datetime", None):
            metadata["date"] = sent.isoformat()
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # The standard parser fails on odd headers in many ways.
        raise Unreadable(f"it is a damaged e-mail ({str(error)[:200]})") from None
    return FileContent([Text(page) for page in pages], metadata or None, mail.guessed_encoding)


def _parsed(data: bytes) -> EmailMessage:
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16", "replace").encode()
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    parser = BytesFeedParser(policy=email.policy.default)
    # In pieces, since the parser makes several copies of what it is given.
    for start in range(0, len(data), MB):
        parser.feed(data[start : start + MB])
    message = cast(EmailMessage, parser.close())
    if not any(name in message for name in (*_HEADERS, "Content-Type")):
        raise Unreadable("it has none of an e-mail's headers; save the message as .eml again")
    return message


class _Mail:
    """Its bounds hold for a message together with all that are attached to it."""

    def __init__(self, read: Reader) -> None:
        self._read, self._attachments, self._characters = read, 0, 0
        self.guessed_encoding: str | None = None

    def pages(self, message: EmailMessage, depth: int) -> list[str]:
        if message.get_content_subtype() in _ENCRYPTED:
            raise Unreadable("it is encrypted, or sealed by S/MIME; save a decrypted copy")
        lines = [f"{name}: {_header(message, name)}" for name in _HEADERS if message[name]]
        blocks, attached = ["\n".join(lines)], []
        for part, embedded in _shown(message):
            name = " ".join((part.get_filename() or "").split())
            if _is_body(part):
                blocks.append(self._body(part))
            elif embedded:
                blocks.append(f"[Picture: {name}]" if name else "[Picture]")
            else:
                shown = name or part.get_content_type()
                try:
                    first, *more = self._attachment(part, name, depth) or [""]
                    attached += [f"# Attachment: {shown}\n\n{first}".strip("\n"), *more]
                    blocks.append(f"[Attached: {shown}]")
                except Unreadable as cause:
                    blocks.append(f"[The attachment {shown} cannot be read: {cause}.]")
        return ["\n\n".join(filter(None, blocks)), *attached]

    def _body(self, part: EmailMessage) -> str:
        if not _payload(part).strip():
            return ""
        try:
            return "\n\n".join(self._file(part, "")).strip("\n")
        except Unreadable as cause:
            return f"[The message's text cannot be read: {cause}.]"

    def _attachment(self, part: EmailMessage, name: str, depth: int) -> list[str]:
        self._attachments += 1
        if self._attachments > _MOST_ATTACHMENTS:
            raise Unreadable(f"only the first {_MOST_ATTACHMENTS} attachments are read")
        if part.get_content_maintype() != "message" and not name.lower().endswith(".eml"):
            return self._file(part, name)
        if depth >= _DEEPEST:
            raise Unreadable(f"it lies inside more than {_DEEPEST} other messages")
        if not part.is_multipart():
            return self.pages(_parsed(_payload(part)), depth + 1)
        inner: list[Any] = list(part.get_payload())
        if part.get_content_subtype() == "delivery-status":
            return ["\n".join(f"{key}: {value}" for own in inner for key, value in own.items())]
        if part["Content-Transfer-Encoding"] == "base64":
            # The standard forbids that for a message, so the parser took all of it for a body.
            inner[0]["Content-Transfer-Encoding"] = "base64"
            return self.pages(_parsed(_payload(inner[0])), depth + 1)
        return self.pages(inner[0], depth + 1)

    def _file(self, part: EmailMessage, name: str) -> list[str]:
        if self._characters > _MOST_CHARACTERS:
            raise Unreadable(f"the message already has over {_MOST_CHARACTERS:,} characters")
        # Senders claim ASCII for anything.
        charset = None if (own := part.get_content_charset()) == "us-ascii" else own
        content = self._read(name, _payload(part), part.get_content_type(), charset)
        self.guessed_encoding = self.guessed_encoding or content.guessed_encoding
        pages = content.pages()
        self._characters += sum(map(len, pages))
        return pages


def _shown(part: EmailMessage, embedded: bool = False) -> Iterator[tuple[EmailMessage, bool]]:
    """The parts that a mail program shows, and whether each is a picture inside an HTML text."""
    if part.get_content_maintype() != "multipart" or not part.is_multipart():
        if part.get_content_subtype() not in _SIGNATURES:
            yield part, embedded and part.get_content_maintype() == "image"
        return
    parts: list[Any] = list(part.iter_parts())
    if part.get_content_subtype() == "alternative":
        # The last text is the richest. Something else, such as an invitation, is shown beside it.
        texts = [own for own in parts if own.is_multipart() or _is_body(own)]
        filled = [own for own in texts if own.is_multipart() or _payload(own).strip()]
        parts = filled[-1:] + [own for own in parts if own not in texts]
    for own in parts:
        yield from _shown(own, part.get_content_subtype() == "related")


def _is_body(part: EmailMessage) -> bool:
    is_text = part.get_content_type() in ("text/plain", "text/html")
    return is_text and not part.is_attachment() and not part.get_filename()


def _payload(part: EmailMessage) -> bytes:
    if part["Content-Transfer-Encoding"] == "base64" and not part.is_multipart():
        # The parser's own way takes five times the size, but forgives more.
        with suppress(ValueError):
            return binascii.a2b_base64(str(part.get_payload()))
    payload = part.get_payload(decode=True)
    return payload if isinstance(payload, bytes) else b""


def _header(message: EmailMessage, name: str) -> str:
    values = message.get_all(name) or []
    text = (", " if isinstance(values[0], AddressHeader) else " ").join(values)
    # The parser leaves raw UTF-8 in an address as it found it.
    return " ".join(text.encode(errors="surrogateescape").decode(errors="replace").split())
