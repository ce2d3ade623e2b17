"""`pharia-local:skill`: the CSI as JSON text, with failures that a skill can catch."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pharia_skill.csi import CsiError
from pharia_skill.csi.files import TAKE_HELD_FILES
from pharia_skill.csi.wire import OPERATIONS, STREAMS, decode, dumps, serve_call
from pharia_skill.definition import STATUS_LINE

from ...calls.call import Interrupted
from ...calls.held import InputWithFiles
from ...calls.skill import (
    Context,
    OutputItem,
    SkillAborted,
    SkillDescription,
    SkillKind,
    SkillMisbehaved,
    SkillRaised,
    SkillRefused,
    uncaught,
)
from ...errors import HostError
from .. import faults
from ..native.instance import Instance, Linked
from ..native.linking import Function, Interface
from . import OpenStream, guest_json, json_object

_FAILURE = "{kind: invalid-input | raised | csi, message: string, traceback: string}"
SIGNATURES: Mapping[str, Mapping[str, str]] = {
    "function-handler": {
        "run": f"(string) -> result<string, {_FAILURE}>",
        "metadata": "() -> string",
    },
    "stream-handler": {"run": f"(string) -> result<_, {_FAILURE}>", "metadata": "() -> string"},
    "draft": {
        "prepare": f"(string) -> result<string, {_FAILURE}>",
        "load": f"(string) -> result<_, {_FAILURE}>",
    },
}
HANDLERS: Mapping[str, SkillKind] = {
    "function-handler": "function",
    "stream-handler": "message_stream",
}
_STATUS = re.compile(rf"{STATUS_LINE}([45][0-9][0-9])\n")
# The guest shortens a long message.
_COMPARED = 200


def _catchable(function: Function) -> Function:
    @functools.wraps(function)
    def attempt(instance: Instance, *arguments: Any) -> tuple[str, Any]:
        try:
            return "ok", function(instance, *arguments)
        except (Interrupted, SkillAborted, SkillMisbehaved):
            raise
        except CsiError as error:
            # Without its frames, which would tie the instance into a cycle.
            instance.csi_failure = copy.copy(error) if isinstance(error, HostError) else None
            return "err", str(error)

    return attempt


def _call(instance: Instance, name: str, body: str) -> str:
    request, held = guest_json(body, f"The request to '{name}'"), instance.held_files
    if name == "held_bytes":
        return dumps(held.piece(request))
    if held.files and name in TAKE_HELD_FILES:
        held.resolve(request)
        if name == "render":
            before = held.size
            drawn = instance.csi.render_concurrent(*OPERATIONS[name].arguments(request))
            reply = [[held.keep(page) for page in pages] for pages in drawn]
            instance.hold(held.size - before)
            return dumps(reply)
    return dumps(serve_call(instance.csi, name, request))


def _open(instance: Instance, name: str, body: str) -> OpenStream:
    if (stream := STREAMS.get(name)) is None:
        raise CsiError(f"This host has no CSI stream '{name}'. A later version may have it.")

    def encode(event: object) -> dict[str, str]:
        name, data = stream.encode_event(event)
        return {"name": name, "data": dumps(data)}

    request = guest_json(body, f"The request to '{name}'")
    if instance.held_files.files:
        instance.held_files.resolve(request)
    return OpenStream(instance, decode(stream.request, request), encode)


INTERFACES: Mapping[str, Interface] = {
    "csi": {
        "call": _catchable(_call),
        "open": _catchable(_open),
        "[method]events.next": _catchable(lambda instance, stream: stream.next()),
    },
    "output": {"write": lambda instance, kind, text: instance.write(OutputItem(kind, text))},
}


def _outcome(instance: Instance, result: tuple[str, Any]) -> Any:
    match result:
        case "ok", value:
            return value
        case _, {"kind": "csi", "message": message, "traceback": traceback}:
            last = instance.csi_failure
            cause = last if last and str(last)[:_COMPARED] in message else CsiError()
            raise uncaught(cause, faults.shortened(message), traceback[-faults.MAX_TRACEBACK :])
        case _, {"message": message, "traceback": traceback} if status := _STATUS.match(traceback):
            traceback = traceback[status.end() :][-faults.MAX_TRACEBACK :]
            raise SkillRefused(int(status[1]), faults.shortened(message), traceback)
    failure = result[1]
    of_input = failure["kind"] == "invalid_input"
    raise instance.raised(failure["message"], failure["traceback"], of_input)


@dataclass(frozen=True)
class LocalSkill:
    linked: Linked
    handler: str
    kind: SkillKind
    digest: str
    set_up: Callable[[Instance], None] = lambda instance: None
    bundle: str = field(default="", repr=False)
    """A draft's files, which `set_up` loads."""

    def metadata(self, context: Context) -> SkillDescription:
        with Instance(self.linked, context) as instance:
            instance.describing = True
            self.set_up(instance)
            text = instance.call(self.handler, "metadata")
        given = json_object(text, "metadata") or {}
        description = given.get("description")
        schemas = [json_object(dumps(given.get(k)), k) for k in ("input_schema", "output_schema")]
        if not isinstance(description, str | None):
            raise SkillMisbehaved("The skill's description is no text.")
        # Clients know only upstream's versions, and this world can do all that 0.4 can.
        takes = given.get("takes_held_files") is True
        return SkillDescription(self.kind, description, "0.4", *schemas, takes_held_files=takes)

    def run(self, input: bytes, context: Context) -> bytes:
        try:
            text = input.decode()
        except UnicodeDecodeError as error:
            raise SkillRaised(f"The input is not UTF-8: {error}.", kind="input") from None
        with Instance(self.linked, context) as instance:
            self.set_up(instance)
            if isinstance(input, InputWithFiles):
                instance.held_files.files.update(input.files)
            output = _outcome(instance, instance.call(self.handler, "run", text))
            return instance.output((output or "").encode())


@dataclass(frozen=True)
class DraftRunner:
    """A component that becomes any skill, given a bundle of its source."""

    linked: Linked
    draft: str
    handlers: Mapping[SkillKind, str]

    def prepare(self, bundle: str, context: Context) -> str:
        """Import the skill once, and return a bundle that loads faster. Blocks."""
        with Instance(self.linked, context) as instance:
            prepared: str = _outcome(instance, instance.call(self.draft, "prepare", bundle))
            return prepared

    def skill(self, kind: SkillKind, digest: str, bundle: str) -> LocalSkill:
        def load(instance: Instance) -> None:
            _outcome(instance, instance.call(self.draft, "load", bundle))

        return LocalSkill(self.linked, self.handlers[kind], kind, digest, load, bundle)
