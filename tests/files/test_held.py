"""Files that stay in the host while a skill runs."""

import asyncio
import base64
import hashlib
import json
import random
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import wasmtime
from pydantic import BaseModel

from pharia_host.admission import Capacity
from pharia_host.api.forms import take_file_memory
from pharia_host.caller import Caller
from pharia_host.calls.held import HeldFiles, InputWithFiles, inlined, with_files_apart
from pharia_host.config.limits import Limits
from pharia_host.errors import TooLarge
from pharia_skill import CsiError, File
from pharia_skill.csi.subschemas import SchemaPlace
from tests.sandbox.guests import local_skill
from tests.support.pictures import noise, opened, saved

DATA = random.Random(0).randbytes(300_001)
ENCODED = base64.b64encode(DATA).decode()
WRAPPED = base64.encodebytes(DATA).decode()


class Blob(BaseModel):
    name: str
    data: str


class Input(BaseModel):
    scans: list[File] | None = None
    blob: Blob | None = None
    either: File | Blob | None = None


@pytest.mark.parametrize(
    ("data", "held"),
    [
        (ENCODED, True),
        (f"data:image/png;base64,{ENCODED}", True),
        (ENCODED.rstrip("="), False),
        (WRAPPED, True),
        (WRAPPED.replace("\n", "\r\n"), True),
        (f"{ENCODED}\\nr", False),
        (f'{ENCODED}" and more', False),
    ],
    ids=["plain", "data URL", "no padding", "wrapped", "MIME", "backslash", "quotation mark"],
)
@pytest.mark.parametrize("escapes", [{}, {ord("/"): r"\/"}, {ord("+"): r"\u002B"}], ids=len)
def test_json_comes_back_letter_for_letter_after_its_files_were_taken_out(data, held, escapes):
    file = json.dumps({"name": "a", "data": data}).translate(escapes)
    text = f'{{"total": 1.10, "scans": [{file}, {file}]}}'.encode()
    apart = with_files_apart(text)
    assert inlined(apart) == text
    assert list(getattr(apart, "files", {}).values()) == [DATA, DATA] * held


@pytest.mark.parametrize(("field", "fits"), [("scans", True), ("blob", False), ("either", False)])
def test_only_what_will_become_a_file_is_held(field, fits):
    file = {"name": "a", "data": ENCODED}
    apart = with_files_apart(json.dumps({field: [file] if field == "scans" else file}).encode())
    assert isinstance(apart, InputWithFiles)
    assert apart.fits(json.loads(apart), SchemaPlace.of(Input.model_json_schema())) is fits


def test_a_call_reaches_only_its_own_files_and_no_more_of_them_than_it_could_hold():
    own, other = (HeldFiles(Limits(skill_memory=1_000_000)) for _ in range(2))
    file = own.keep(File("a", DATA))
    with pytest.raises(CsiError):
        other.resolve([{"file": dict(file)}])
    with pytest.raises(TooLarge, match="skill-memory"):
        own.resolve([{"file": dict(file)} for _ in range(4)])
    assert own.keep(File("b", DATA)) == {"name": "b", "data": ENCODED}


@pytest.mark.parametrize("way", ["form", "json", "wrapped json"])
def test_a_file_is_the_same_to_a_skill_whether_or_not_the_host_holds_it(served, way):
    scan = saved(noise(400, 300))
    if way == "form":
        response = served.http.post("/v1/skills/local/keep/run", files={"scan": ("a", scan.data)})
    else:
        encode = base64.encodebytes if way == "wrapped json" else base64.b64encode
        response = served.run("keep", {"scan": {"name": "a", "data": encode(scan.data).decode()}})
    assert response.status_code == 200, response.text
    output = response.json()
    assert output["entered_early"] is False
    assert output["digests"] == [hashlib.sha256(scan.data).hexdigest()] * 4
    # The model cannot see, which is found only after the request's files have been read.
    assert ["'default'" in refusal for refusal in output["refusals"]] == [True, True], output[
        "refusals"
    ]
    page = File("page", base64.b64decode(output["page"]["data"]))
    assert opened(page).tobytes() == noise(400, 300).tobytes()
    assert "takes_held_files" not in served.http.get("/v1/skills/local/keep/metadata").json()


def test_a_skill_that_cannot_describe_itself_still_gets_a_large_file(served):
    (served.skills / "mute.wasm").write_bytes(wasmtime.wat2wasm(local_skill(metadata="?")))
    input = {"name": "a", "data": base64.b64encode(DATA[:49_200]).decode()}
    assert served.http.get("/v1/skills/local/mute/metadata").status_code == 500
    assert served.run("mute", input).json() == input


@pytest.mark.anyio
async def test_large_inputs_take_turns_and_small_ones_do_not_wait():
    capacity, caller = Capacity(Limits(file_memory="20MiB")), Caller()
    host = SimpleNamespace(services=SimpleNamespace(capacity=capacity))
    first, second = (SimpleNamespace(state=SimpleNamespace(at_end=ExitStack())) for _ in range(2))
    await take_file_memory(first, host, caller, 2 << 20)
    waiting = asyncio.create_task(take_file_memory(second, host, caller, 2 << 20))
    await take_file_memory(None, host, caller, 900_000)
    assert not (await asyncio.wait([waiting], timeout=0.05))[0]
    first.state.at_end.close()
    await waiting


def test_a_large_input_gives_its_memory_back_when_its_call_fails(served):
    # Each takes more than half of `file-memory`, so the second starts only if the first ends.
    for _ in range(2):
        assert served.run("keep", {"unused": "x" * (33 << 20)}).status_code == 400
