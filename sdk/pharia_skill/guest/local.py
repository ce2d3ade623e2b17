"""The guest's side of `pharia-local:skill`."""

import binascii
import io
from collections.abc import Callable, Generator, Sequence
from typing import Any

from componentize_py_types import Err
from pydantic_core import from_json
from wit_world.imports import csi, failures

from ..csi.errors import CsiError
from ..csi.files import TAKE_HELD_FILES, by_reference, fetch_held
from ..csi.numerals import loads
from ..csi.wire import Json, JsonCsi, dumps
from ..definition import STATUS_LINE, Definition, Failure, Kind
from .handlers import TextWriter

# Their numbers keep every digit. For the floats of a model, that would only cost time.
_PASS_VALUES_ON = ("store", "call_skill", "documents", "document_metadata")


class LocalCsi(JsonCsi):
    def _run_batch(self, name: str, requests: Sequence[Any]) -> list[Any]:
        requests = list(requests)  # A generator may use the CSI itself.
        outer = by_reference.set(name in TAKE_HELD_FILES)
        try:
            return super()._run_batch(name, requests)
        finally:
            by_reference.reset(outer)

    def _encode_stream(self, request: object) -> Json:
        outer = by_reference.set(True)
        try:
            return super()._encode_stream(request)
        finally:
            by_reference.reset(outer)

    def _held_bytes(self, reference: str) -> bytes:
        data = io.BytesIO()
        while piece := self._call("held_bytes", [reference, data.tell()]):
            data.write(binascii.a2b_base64(piece))
        return data.getvalue()

    def _call(self, name: str, body: Json) -> Json:
        try:
            reply = csi.call(name, dumps(body))
            return loads(reply) if name in _PASS_VALUES_ON else from_json(reply)
        except Err as error:
            raise CsiError(error.value) from None

    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        try:
            with csi.open(name, dumps(body)) as events:
                while (event := events.next()) is not None:
                    yield event.name, from_json(event.data)
        except Err as error:
            raise CsiError(error.value) from None


def reported(run: Callable[..., Any], *arguments: object) -> Any:
    """The result of `run`, with a `Failure` as the error of the export."""
    try:
        return run(*arguments)
    except Failure as failure:
        kind = failures.FailureKind[failure.kind.upper()]
        status = f"{STATUS_LINE}{failure.status}\n" if failure.status else ""
        raise Err(failures.Failure(kind, failure.message, status + failure.traceback)) from None


def exports(kind: Kind, begin: Callable[[], Definition]) -> dict[str, type]:
    """The class that componentize-py looks for. `begin` gives the skill at the start of a call."""
    host = LocalCsi()

    class Handler:
        def metadata(self) -> str:
            return dumps({**begin().metadata, "takes_held_files": True})

        def _run(self, input: str, *writer: TextWriter) -> Any:
            fetch_held.set(host._held_bytes)
            return reported(begin().run, input, host, *writer)

    if kind == "function":

        class FunctionHandler(Handler):
            def run(self, input: str) -> Any:
                return self._run(input)

        return {"FunctionHandler": FunctionHandler}

    # Only the worlds that stream have this interface.
    from wit_world.imports import output

    kinds = {kind.name.lower(): kind for kind in output.ItemKind}
    writer = TextWriter(lambda kind, text: output.write(kinds[kind], text))

    class StreamHandler(Handler):
        def run(self, input: str) -> None:
            self._run(input, writer)

    return {"StreamHandler": StreamHandler}
