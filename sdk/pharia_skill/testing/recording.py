"""Record a skill's CSI calls once, and replay them with no host and no model."""

import difflib
import json
from collections.abc import Generator, Mapping
from pathlib import Path

from ..csi import Csi, CsiError, wire
from ..csi.subschemas import subschemas
from ..csi.wire import Json, JsonCsi
from ..disk import atomic_write

FORMAT_VERSION = 1


class RecordingCsi(JsonCsi):
    """Passes calls on to `csi`, and keeps them and their answers for `save`.

    `models` says which model each alias stands for. Those that the calls name are saved too.
    """

    def __init__(self, csi: Csi, models: Mapping[str, str] | None = None) -> None:
        self._csi = csi
        self._models = models or {}
        self._calls: list[Json] = []

    def save(self, path: Path | str) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        named = {alias for call in self._calls for alias in _aliases(call)}
        models = {alias: self._models[alias] for alias in sorted(named & self._models.keys())}
        recording = _copy({"version": FORMAT_VERSION, "models": models, "calls": self._calls})
        with atomic_write(path) as file:
            file.write(f"{json.dumps(recording, indent=2, ensure_ascii=False)}\n".encode())

    def _call(self, name: str, body: Json) -> Json:
        entry = self._begin(name, body)
        try:
            entry["response"] = _copy(wire.serve_call(self._csi, name, body))
        except CsiError as error:
            entry["error"] = str(error)
            raise
        return _copy(entry["response"])

    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        entry = self._begin(name, body)
        entry["events"] = []
        try:
            for event in wire.serve_stream(self._csi, name, body):
                entry["events"].append(event)
                yield event
        except CsiError as error:
            entry["error"] = str(error)
            raise

    def _begin(self, name: str, body: Json) -> Json:
        self._calls.append({"function": name, "request": _copy(body)})
        return self._calls[-1]


class ReplayCsi(JsonCsi):
    """Answers from a saved recording, in any order. A call that it lacks fails the test.

    So does an alias that stands for another model in `models` than it did in the recording.
    """

    def __init__(self, path: Path | str, models: Mapping[str, str] | None = None) -> None:
        self._path = Path(path)
        self._position = 0
        try:
            recording = json.loads(self._path.read_bytes())
            version, self._unused = recording["version"], recording.get("calls", [])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is no CSI recording ({error}). Record it again.") from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} is a recording of version {version}, and this pharia-local reads "
                f"version {FORMAT_VERSION}. Upgrade it, or record again."
            )
        for alias, recorded in recording.get("models", {}).items():
            if (now := (models or {}).get(alias, recorded)) != recorded:
                raise self._changed(f"The model '{alias}' was {recorded}, and is now {now}.")

    def assert_all_replayed(self) -> None:
        """Fails if the skill made fewer calls than were recorded."""
        if self._unused:
            functions = ", ".join(entry["function"] for entry in self._unused)
            raise self._changed(f"These recorded CSI calls were not made: {functions}.")

    def _call(self, name: str, body: Json) -> Json:
        entry, order = self._take(name, body)
        if "error" in entry:
            raise CsiError(entry["error"])
        return [entry["response"][index] for index in order] if body else entry["response"]

    def _events(self, name: str, body: Json) -> Generator[tuple[str, Json], None, None]:
        entry, _ = self._take(name, body)
        yield from entry["events"]
        if "error" in entry:
            raise CsiError(entry["error"])

    def _take(self, name: str, body: Json) -> tuple[Json, list[int]]:
        """The earliest unused entry for this call, and where each request of a batch is in it."""
        self._position += 1
        call = f"CSI call {self._position}"
        for index, entry in enumerate(self._unused):
            if entry["function"] == name:
                recorded, now = _comparable(entry, name, body)
                if sorted(recorded) == sorted(now):
                    return self._unused.pop(index), _places(now, recorded)
        if not self._unused:
            raise self._changed(f"{call} is a '{name}', and the recording ends before it.")
        entry = next((e for e in self._unused if e["function"] == name), self._unused[0])
        before, after = ("\n".join(side).splitlines() for side in _comparable(entry, name, body))
        before, after = [entry["function"], *before], [name, *after]
        diff = "\n".join(difflib.unified_diff(before, after, "recorded", "now", lineterm=""))
        raise self._changed(f"{call} has changed:\n{diff}")

    def _changed(self, how: str) -> AssertionError:
        return AssertionError(f"{how}\nIf that is intended, delete {self._path} and record again.")


def _copy(value: Json) -> Json:
    return json.loads(wire.dumps(value))


def _aliases(call: Json) -> Generator[str, None, None]:
    requests = call["request"] if isinstance(call["request"], list) else [call["request"]]
    for request in requests:
        if isinstance(request, dict):
            alias = request.get("model") or (request.get("params") or {}).get("model")
            if alias:
                yield "embedding" if (call["function"], alias) == ("embed", "default") else alias


def _comparable(entry: Json, name: str, body: Json) -> tuple[list[str], list[str]]:
    """The recorded requests and the present ones, each as a text."""
    recorded, now = entry["request"], _copy(body)
    if _predates_exact_schemas(recorded):
        recorded, now = _with_fields_alone(_copy(recorded)), _with_fields_alone(now)
    return _texts(entry["function"], recorded), _texts(name, now)


def _places(wanted: list[str], among: list[str]) -> list[int]:
    places: dict[str, list[int]] = {}
    for index, text in enumerate(among):
        places.setdefault(text, []).append(index)
    return [places[text].pop(0) for text in wanted]


def _chat_params(body: Json) -> list[Json]:
    requests = body if isinstance(body, list) else [body]
    return [r.get("params", {}) for r in requests if isinstance(r, dict) and "messages" in r]


def _predates_exact_schemas(body: Json) -> bool:
    """The SDK that knew no `sources` described the same class with another schema."""
    return any("sources" not in params for params in _chat_params(body))


def _with_fields_alone(body: Json) -> Json:
    """Of each schema, only what both SDKs agree on: its fields and their descriptions."""
    for params in _chat_params(body):
        places = [(tool, "parameters") for tool in params.get("tools") or ()]
        if isinstance(wanted := params.get("response_format"), dict) and "json_schema" in wanted:
            places.append((wanted["json_schema"], "schema"))
        for holder, key in places:
            fields = [
                [name, isinstance(field, dict) and field.get("description")]
                for part in subschemas(holder[key])
                for name, field in part.get("properties", {}).items()
            ]
            holder[key] = {"fields": fields}
    return body


def _texts(name: str, body: Json) -> list[str]:
    # Through today's codec, so that a field added since the recording takes its default.
    if stream := wire.STREAMS.get(name):
        requests = [wire.encode(wire.decode(stream.request, body))]
    else:
        operation = wire.OPERATIONS[name]
        requests = [operation.encode_request(operation.decode_request(r)) for r in body or ()]
    return [json.dumps(request, indent=2, ensure_ascii=False) for request in requests]
