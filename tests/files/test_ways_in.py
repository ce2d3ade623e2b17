import base64
import hashlib
import json
import re
import subprocess

import pytest
from fastapi.testclient import TestClient

from pharia_host.app import create_app
from pharia_host.calls.inputs import read_file, with_paths_read
from pharia_host.cli.banner import curl_body
from pharia_host.config.limits import Limits
from pharia_host.config.settings import Settings
from pharia_host.errors import HostError
from pharia_skill.csi.subschemas import SchemaPlace
from tests.api.test_mcp import connect, tools
from tests.files.conftest import SKILLS
from tests.files.skills.attach import Input
from tests.support.hosts import PHARIA_HOST, sse

DATA = bytes(range(256)) + b"\r\n--\r\n"
ENCODED = base64.b64encode(DATA).decode()
SCAN = ("scan", ("März 1.pdf", DATA))
RUN = "/v1/skills/local/attach/run"


def named(name, data=DATA):
    return f"{name} {hashlib.sha256(data).hexdigest()}"


def text(name, value):
    return name, (None, value)


def test_a_file_comes_and_goes_as_base64(served):
    output = served.run("attach", {"scan": {"name": "a.pdf", "data": ENCODED}}).json()
    assert output["files"] == [named("a.pdf")]
    assert output["copy_of_scan"] == {"name": "copy", "data": ENCODED}


@pytest.mark.parametrize(
    ("parts", "files", "rest"),
    [
        ([], [], {}),
        ([text("note", "007"), text("copies", "2")], [], {"note": "007", "copies": 2}),
        ([text("tags", "[a] b")], [], {"tags": ["[a] b"]}),
        ([text("tags", "a"), text("tags", "1")], [], {"tags": ["a", "1"]}),
        ([text("tags", '["a", "b"]')], [], {"tags": ["a", "b"]}),
        ([text("input", '{"note": "é"}')], [], {"note": "é"}),
        ([("input", ("blob", b'{"copies": 3}'))], [], {"copies": 3}),
        ([("more", ("b", b"1"))], [named("b", b"1")], {}),
        ([("more", ("b", b"1")), ("more", ("c", b""))], [named("b", b"1"), named("c", b"")], {}),
        ([("cover", ("b", b"1" * 2**21))], [named("b", b"1" * 2**21)], {}),
        ([("cover", ("", b"")), text("copies", "")], [], {}),
    ],
)
def test_a_forms_parts_are_the_inputs_fields(served, parts, files, rest):
    response = served.http.post(RUN, files=[SCAN, *parts])
    assert response.status_code == 200, response.text
    assert response.json()["files"] == [named("März 1.pdf"), *files]
    assert response.json()["rest"] == rest


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([("scna", ("a", b""))], "no file field 'scna' (it has: scan, more, cover)"),
        ([text("scan", "a.pdf")], "-F scan=@PATH"),
        ([SCAN, SCAN], "takes one value, and 2 are given"),
        ([SCAN, text("copies", "two")], "copies: Input should be a valid integer"),
        ([SCAN, text("input", "{")], "The part 'input' is not valid JSON"),
        ([SCAN, text("input", '{"scan": null}')], "'scan' is given twice"),
        ([text("note", "a")], "scan: Field required"),
    ],
)
def test_a_wrong_form_is_refused_with_the_cause(served, parts, cause):
    response = served.http.post(RUN, files=parts)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_a_form_that_is_cut_off_runs_nothing(served):
    request = served.http.build_request("POST", RUN, files=[SCAN, ("cover", ("b", DATA))])
    headers = {"Content-Type": request.headers["Content-Type"]}
    response = served.http.post(RUN, content=request.read()[:-100], headers=headers)
    assert (response.status_code, "cut off" in response.text) == (400, True)


def test_a_stream_takes_a_form_too(served):
    events = dict(sse(served.http.post(RUN.replace("/run", "/debug"), files=[SCAN])))
    assert events["result"]["output"]["files"] == [named("März 1.pdf")]


def test_no_route_takes_a_path(served):
    response = served.run("attach", {"scan": str(SKILLS / "attach.py")})
    assert (response.status_code, "scan: Input should be" in response.text) == (400, True)


def test_another_sites_page_cannot_post_a_form_to_an_open_host(tmp_path):
    models = {"unused": {"source": "unused", "url": "http://127.0.0.1:9/v1"}}
    # The app is called in this process, and listens nowhere.
    open_to_all = {"bind": "0.0.0.0", "access": {"no-auth": True}, "metrics_address": ""}
    app = create_app(Settings(models=models, data_dir=tmp_path, **open_to_all))
    with TestClient(app) as client:
        foreign = client.post(RUN, files=[SCAN], headers={"Origin": "https://other.example"})
        own = client.post(RUN, files=[SCAN], headers={"Origin": "http://testserver"})
    assert (foreign.status_code, own.status_code) == (403, 400)


@pytest.mark.anyio
async def test_an_mcp_client_gives_a_file_as_base64(served):
    async with connect(served) as client:
        schema = (await tools(client))["attach"].input_schema
        result = await client.call_tool("attach", {"scan": {"name": "a.pdf", "data": ENCODED}})
    assert "base64" in schema["$defs"]["File"]["description"]
    assert result.structured_content["files"] == [named("a.pdf")]


def test_call_takes_files_by_flag_and_by_path_beside_the_input(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a=1.pdf", "in/b", "in/c"):
        (tmp_path / name).write_bytes(DATA)
    input = {"more": ["b"], "letter": {"enclosure": "c"}, "note": "b"}
    (tmp_path / "in/input.json").write_text(json.dumps(input))
    flags = ["--file", "scan=a=1.pdf", "--input", "@in/input.json", "--data-dir", "data"]
    command = [*PHARIA_HOST, "call", SKILLS / "attach.py", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["files"] == list(map(named, ["a=1.pdf", "b", "c"]))
    assert json.loads(result.stdout)["rest"] == {"note": "b"}


@pytest.mark.parametrize(
    ("path", "cause"),
    [("gone", "gone: No such file"), ("big", "request-body"), ("", "Is a directory")],
)
def test_a_path_that_cannot_be_read_is_named(tmp_path, path, cause):
    (tmp_path / "big").write_bytes(bytes(100_001))
    place, limits = SchemaPlace.of(Input.model_json_schema()), Limits(request_body=100_000)
    with pytest.raises(HostError, match=re.escape(cause)):
        with_paths_read({"scan": path}, place, tmp_path, lambda path: read_file(path, limits))


def test_the_suggested_curl_line_sends_a_file_as_a_part():
    assert curl_body(Input.model_json_schema()) == "-F scan=@FILE"
