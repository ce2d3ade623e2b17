from pydantic import BaseModel

from pharia_skill import Csi, Message, MessageWriter, message_stream


class Nothing(BaseModel):
    pass


@message_stream
def forward(csi: Csi, writer: MessageWriter[None], input: Nothing) -> None:
    with csi.chat_stream("default", [Message.user("Go on.")]) as reply:
        writer.forward_response(reply)
