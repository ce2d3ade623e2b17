"""The text of small skills."""

import textwrap

_HEAD = """\
from pydantic import RootModel
from pharia_skill import Csi, MessageWriter, message_stream, skill
"""


def function(result="'hello'", above=""):
    """A skill that answers any input with the value of `result`."""
    return f"""{textwrap.dedent(above)}
{_HEAD}
@skill
def run(csi: Csi, input: RootModel) -> RootModel:
    return RootModel({result})
"""


STREAM = f"""{_HEAD}
@message_stream
def run(csi: Csi, writer: MessageWriter[None], input: RootModel) -> None:
    writer.begin_message()
"""
