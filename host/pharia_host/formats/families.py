"""The formats by name, and which of them a chat template speaks."""

from ..errors import InvalidRequest
from .format import Format
from .hermes import Fallback, Hermes
from .hunyuan import Hunyuan
from .llama3 import Llama3
from .mistral import Mistral
from .qwen_xml import QwenXml
from .solar import Solar

# The first match wins: both of Qwen's forms use `<tool_call>`, and the last matches anything.
FAMILIES: tuple[type[Format], ...] = (Solar, Hunyuan, QwenXml, Hermes, Mistral, Llama3, Fallback)


def select_format(name: str | None, template: str = "") -> Format:
    """The format called `name` or, without one, the one that `template` speaks."""
    for family in FAMILIES:
        if family.name == name or (name is None and family.recognises(template)):
            return family(template)
    known = ", ".join(family.name for family in FAMILIES)
    raise InvalidRequest(f"There is no reply format called '{name}'. Use one of: {known}.")
