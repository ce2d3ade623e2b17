import time
from typing import Any

from pydantic import BaseModel

from pharia_skill import ChatParams, CompletionParams, Csi, CsiError, IndexPath, Message, skill

HELLO = [Message.user("Say hello.")]


class Input(BaseModel):
    do: str
    text: str = ""
    number: float = 0


class Output(BaseModel):
    value: Any


@skill
def act(csi: Csi, input: Input) -> Output:
    """Do as told."""
    match input.do:
        case "raise":
            print("about to raise")
            raise ValueError(input.text)
        case "sleep":
            print("asleep")
            time.sleep(input.number)
        case "spin":
            while True:
                pass
        case "print":
            for _ in range(int(input.number)):
                print(input.text)
        case "repeat":
            return Output(value=input.text * int(input.number))
        case "chat":
            reply = csi.chat(input.text, HELLO, ChatParams(max_tokens=4))
            return Output(value=reply.message.content)
        case "catch":
            try:
                csi.complete(input.text, "a")
            except CsiError as error:
                return Output(value=str(error))
        case "ask":
            csi.chat("default", [Message.user(input.text)])
        case "ramble":
            csi.complete("default", "1, 2, 3,", CompletionParams(max_tokens=8000))
        case "search":
            csi.search(IndexPath(input.text, "notes", "default"), "a")
        case "add":
            total = 0
            for _ in range(3):
                total = int(csi.invoke_tool("add", a=total, b=int(input.number)).text())
            return Output(value=total)
    return Output(value=input.text)
