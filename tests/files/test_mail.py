from email.message import EmailMessage

import pytest

from pharia_host.files.readers import read_content, read_pages
from pharia_host.files.text import Unreadable
from tests.files.pdfs import partly_scanned

HEAD = "From: Zoë Müller <zoe@example.org>\nDate: Wed, 04 Mar 2026 09:30:00 +0100\nSubject: Größen"


def message(text="Hello.", **options):
    mail = EmailMessage()
    for line in HEAD.split("\n"):
        name, value = line.split(": ")
        mail[name] = value
    mail.set_content(text, **options)
    return mail


def read(mail):
    return read_pages("a.eml", mail.as_bytes())


@pytest.mark.parametrize(
    ("text", "charset", "cte"),
    [
        ("Grüße für 5 €", "utf-8", "base64"),
        ("Grüße", "iso-8859-1", "quoted-printable"),
        ("Привет", "koi8-r", "8bit"),
        ("これは文章です。", "iso-2022-jp", "7bit"),
        ("مرحبا بكم", "windows-1256", "base64"),
    ],
)
def test_headers_and_text_are_decoded(text, charset, cte):
    assert read(message(text, charset=charset, cte=cte)) == [f"{HEAD}\n\n{text}"]


def test_the_index_can_filter_by_sender_and_date():
    assert read_content("a", message().as_bytes(), "message/rfc822").metadata == {
        "from": "Zoë Müller <zoe@example.org>",
        "subject": "Größen",
        "date": "2026-03-04T09:30:00+01:00",
    }


def test_of_two_forms_of_the_text_the_richer_is_read_once():
    mail = message("Pen 4")
    mail.add_alternative("<table><tr><td>Pen<td><td>4<tr><td>a<td>b<td>c</table>", subtype="html")
    mail.get_payload(1).add_related(b"GIF89a", "image", "gif", filename="logo.gif")
    assert read(mail) == [f"{HEAD}\n\nPen\t\t4\na\tb\tc\n\n[Picture: logo.gif]"]


def test_attachments_are_further_pages_and_one_that_cannot_be_read_is_named():
    mail = message()
    mail.add_attachment("a;b\n1;2\n", subtype="csv", filename="Beträge.csv")
    mail.add_attachment(b"PK\x03\x04", "application", "zip", filename="old.zip")
    mail.add_attachment(partly_scanned(), "application", "octet-stream", filename="bill.pdf")
    mail.add_attachment(message("Earlier."))
    first, table, one, scan, _, _, earlier = read(mail)
    assert "Hello.\n\n[Attached: Beträge.csv]\n\n[The attachment old.zip cannot be read: " in first
    assert table == "# Attachment: Beträge.csv\n\na\tb\n1\t2"
    assert one == "# Attachment: bill.pdf\n\nOne"
    assert scan.endswith("is an image with no text.]")
    assert earlier.endswith(f"{HEAD}\n\nEarlier.")


@pytest.mark.parametrize("as_file", [False, True])
def test_messages_within_messages_are_read_to_a_depth(as_file):
    mail = message("The innermost.")
    for _ in range(7):
        inner, mail = mail, message()
        if as_file:
            mail.add_attachment(inner.as_bytes(), "application", "octet-stream", filename="a.eml")
        else:
            mail.add_attachment(inner)
    pages = read(mail)
    assert len(pages) == 6
    assert "it lies inside more than 5 other messages" in pages[-1]


def test_attachments_past_the_limit_are_named():
    mail = message()
    for number in range(101):
        mail.add_attachment("Text", filename=f"{number}.txt")
    first, *attached = read(mail)
    assert len(attached) == 100
    assert first.endswith("100.txt cannot be read: only the first 100 attachments are read.]")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Only some text.", "none of an e-mail's headers"),
        (b"Content-Type: application/pkcs7-mime\n\nAAAA", "encrypted"),
    ],
)
def test_what_is_no_readable_message_is_refused(data, cause):
    with pytest.raises(Unreadable, match=cause):
        read_pages("a.eml", data)
