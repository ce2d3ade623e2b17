import base64
import json

import pytest
from pydantic import BaseModel, ConfigDict, ValidationError

from pharia_skill import Box, ChatRequest, File, Message, NoTextError, Quote
from pharia_skill.csi import wire
from pharia_skill.csi.numerals import as_json
from pharia_skill.testing import RecordingCsi, ReplayCsi, StubCsi

EVERY_BYTE = bytes(range(256))
ENCODED = base64.b64encode(EVERY_BYTE).decode()


class Input(BaseModel):
    model_config = ConfigDict(strict=True)

    scan: File


def parsed(data):
    return Input.model_validate_json(json.dumps({"scan": {"name": "a.pdf", "data": data}})).scan


@pytest.mark.parametrize(
    "data",
    [
        ENCODED,
        ENCODED.rstrip("="),
        base64.urlsafe_b64encode(EVERY_BYTE).decode(),
        base64.encodebytes(EVERY_BYTE).decode().replace("\n", "\r\n"),
        f"data:application/pdf;base64,{ENCODED}",
    ],
    ids=["plain", "unpadded", "url-safe", "wrapped", "data-url"],
)
def test_base64_is_read_as_tools_write_it(data):
    assert parsed(data) == File("a.pdf", EVERY_BYTE)


@pytest.mark.parametrize("data", ["/tmp/a.pdf", "A", "Grüße", "data:text/plain,hello", "QQ==QQ=="])
def test_what_is_not_base64_is_refused(data):
    with pytest.raises(ValidationError, match=r"scan\.data\s+.*bytes in base64"):
        parsed(data)


def test_a_file_is_the_same_json_wherever_it_is_written():
    file, expected = File("a.pdf", EVERY_BYTE), {"name": "a.pdf", "data": ENCODED}
    assert json.loads(Input(scan=file).model_dump_json()) == {"scan": expected}
    assert as_json({"scan": file}) == {"scan": expected}
    assert wire.encode(file) == expected
    assert wire.decode(File, expected) == file


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_the_schema_marks_a_file(mode):
    schema = Input.model_json_schema(mode=mode)["$defs"]["File"]
    assert (schema["type"], schema["format"]) == ("object", "file")
    assert schema["required"] == ["name", "data"]
    assert schema["properties"]["data"]["contentEncoding"] == "base64"


def test_a_file_from_a_path_keeps_only_its_name_and_prints_no_bytes(tmp_path):
    (tmp_path / "März.bin").write_bytes(EVERY_BYTE)
    file = File.from_path(tmp_path / "März.bin")
    assert (file.name, file.data, repr(file)) == ("März.bin", EVERY_BYTE, "File(name='März.bin')")


class Conversation(BaseModel):
    messages: list[Message]


def test_a_message_without_images_keeps_its_released_json():
    released = {"role": "user", "content": "a", "reasoning_content": None}
    released |= {"tool_calls": None, "tool_call_id": None}
    for message in (Message.user("a"), Message.user("a", images=[])):
        assert wire.encode(message) == released
        assert Conversation(messages=[message]).model_dump(mode="json") == {"messages": [released]}


def test_a_messages_images_survive_the_wire_and_a_model():
    request = ChatRequest("m", [Message.user("a", images=[File("a.png", EVERY_BYTE)])])
    assert wire.encode(request)["messages"][0]["images"] == [{"name": "a.png", "data": ENCODED}]
    assert wire.decode(ChatRequest, wire.encode(request)) == request
    saved = Conversation(messages=request.messages).model_dump_json()
    assert Conversation.model_validate_json(saved).messages == request.messages


@pytest.mark.parametrize("images", [File("a", b""), ["a.png"], [b"a"], "a.png"])
def test_images_must_be_a_list_of_files(images):
    with pytest.raises(TypeError, match="list of files"):
        Message.user("a", images=images)


def test_a_file_with_no_text_has_an_error_of_its_own_that_survives_a_recording(tmp_path):
    scan, recorder = File("scan.pdf", b""), RecordingCsi(StubCsi())
    with pytest.raises(NoTextError, match=r"'scan\.pdf' cannot be read: it holds no text"):
        recorder.read(scan)
    recorder.save(tmp_path / "calls.json")
    with pytest.raises(NoTextError):
        ReplayCsi(tmp_path / "calls.json").read(scan)


def test_locate_asks_for_the_page_of_its_quote():
    quote = Quote("due")
    quote.source, quote.start = 2, 7
    assert RecordingCsi(StubCsi()).locate(File("a.pdf", b"a"), quote) == [Box(2, 0, 0, 1, 1)]
