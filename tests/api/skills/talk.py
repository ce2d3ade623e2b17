import contextlib

from pydantic import BaseModel

from pharia_skill import (
    ChatParams,
    CompletionParams,
    Csi,
    Message,
    MessageWriter,
    ToolError,
    message_stream,
)


class Input(BaseModel):
    steps: list[str]
    text: str = ""


class Ending(BaseModel):
    steps: int


def shout(word: str) -> str:
    return word.upper()


@message_stream
def talk(csi: Csi, writer: MessageWriter[Ending], input: Input) -> None:
    """Write as told."""
    for step in input.steps:
        match step:
            case "begin":
                writer.begin_message("assistant")
            case "think":
                writer.append_to_reasoning(input.text)
            case "append":
                writer.append_to_message(input.text)
            case "end":
                writer.end_message(Ending(steps=len(input.steps)))
            case "print":
                print(input.text)
            case "raise":
                raise KeyError(input.text)
            case "tools":
                csi.invoke_tool("add", a=1, b=2)
                with contextlib.suppress(ToolError):
                    csi.invoke_tool("saboteur")
            case "chat":
                messages = [Message.user("Say hello.")]
                writer.forward_response(csi.chat_stream("default", messages, ChatParams(4)))
            case "loop":
                params = ChatParams(
                    max_tokens=60, tool_choice="required", parallel_tool_calls=False
                )
                messages = [Message.user("Shout the word hello.")]
                reply = csi.chat_stream("default", messages, params, tools=[shout], max_rounds=1)
                writer.forward_response(reply)
            case "ramble":
                endless = CompletionParams(max_tokens=8000)
                writer.forward_response(csi.completion_stream("default", "1, 2, 3,", endless))
            case "flood":
                for count in range(100_000):
                    print(f"wrote {count}")
                    writer.append_to_message("x" * 50_000)
