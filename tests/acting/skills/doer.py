import socket
import urllib.request
from typing import Any

from pydantic import BaseModel, TypeAdapter

from pharia_skill import Csi, CsiError, IndexPath, Message, SkillError, needs_approval, skill


class Input(BaseModel):
    do: str
    text: str = ""
    number: int = 0
    inner: Any = None


class Output(BaseModel):
    value: Any


def chat(csi: Csi, history: list[Any], approvals: dict[str, bool]) -> Output:
    """The client keeps the conversation."""

    @needs_approval
    def pay() -> str:
        return csi.http("shop").post("/gate").text

    messages = TypeAdapter(list[Message]).validate_python(history)
    csi.chat("default", messages, tools=[pay], approvals=approvals)
    return Output(value=messages)


@skill
def doer(csi: Csi, input: Input) -> Output:
    match input.do:
        case "get":
            response = csi.http("shop").get(input.text)
            return Output(value=[response.status_code, response.text])
        case "post":
            csi.http("shop").post(input.text)
            return csi.call_skill("doer", input.inner, Output)
        case "fail":
            csi.http("shop").get(input.text).raise_for_status()
        case "search":
            csi.search(IndexPath(input.text, "notes", "default"), "a")
        case "chat":
            return chat(csi, **input.inner)
        case "user":
            return Output(value=csi.user)
        case "count":
            return Output(value=csi.store.update(input.text, lambda count: (count or 0) + 1))
        case "call":
            return csi.call_skill(input.text, input.inner, Output)
        case "catch":
            try:
                csi.call_skill(input.text, input.inner)
            except (CsiError, SkillError) as error:
                return Output(value=f"{type(error).__name__}: {error}")
        case "meet":
            csi.store.update(input.text, lambda count: (count or 0) + 1)
            while csi.store.get(input.text) < input.number:
                pass
            return csi.call_skill("doer", input.inner, Output)
        case "circle":
            return csi.call_skill("doer", input, Output)
        case "refuse":
            raise SkillError(input.number, input.text)
        case "raise":
            raise ValueError(input.text)
        case "socket":
            socket.create_connection(("127.0.0.1", input.number))
        case "urlopen":
            urllib.request.urlopen(f"https://127.0.0.1:{input.number}")
    return Output(value=csi.caller)
