"""A streaming skill for pharia-skill 0.20.0: it forwards a chat, with a tool loop if asked."""

from pydantic import BaseModel

import pharia_skill as ps


class Input(BaseModel):
    text: str
    model: str = "default"
    tools: list[str] | None = None
    max_tokens: int = 8
    fail: bool = False


class Ending(BaseModel):
    finish_reason: ps.FinishReason
    roles: list[str]


@ps.message_stream
def streaming(csi: ps.Csi, writer: ps.MessageWriter[Ending], input: Input) -> None:
    messages = [ps.Message.user(input.text)]
    params = ps.ChatParams(max_tokens=input.max_tokens)

    def ending(reply):
        roles = [message.role.value for message in messages]
        return Ending(finish_reason=reply.finish_reason(), roles=roles)

    with csi.chat_stream(input.model, messages, params, tools=input.tools) as reply:
        writer.forward_response(reply, ending)
    if input.fail:
        raise LookupError("failed after the message")
