"""Markdown is kept as it is written. Its YAML front matter becomes the metadata."""

import re
from typing import Any

import yaml

from pharia_skill.csi.document_index import Text

from .text import Encoding, FileContent, Unreadable, document_text

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)(?:---|\.\.\.)[ \t]*(?:\n+|\Z)", re.DOTALL)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_WORDS = (("true", True), ("false", False), ("null", None), ("~", None), ("", None))


def read_markdown(data: bytes, encoding: Encoding) -> FileContent:
    text = document_text(data, encoding)
    # Text between two rules is no front matter unless it starts with a key.
    if not (match := _FRONT_MATTER.match(text)) or not _starts_with_key(match[1]):
        return FileContent([Text(text)])
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(match[1])):
            raise Unreadable("its front matter uses a YAML alias (*name); write the value out")
        metadata = _value(yaml.compose(match[1], yaml.BaseLoader), match[1])
    except (yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "problem", None) or "unreadable"
        raise Unreadable(
            f"its front matter is not valid YAML ({cause}); put values with a colon in quotes"
        ) from None
    return FileContent([Text(text[match.end() :])], metadata)


def _starts_with_key(block: str) -> bool:
    return bool(re.match(r"(?:[ \t]*(?:#.*)?\n)*[\"']?[\w.-]+[\"']?[ \t]*:\s", block))


def _value(node: yaml.Node | None, source: str) -> Any:
    """JSON's types only. PyYAML's own would read the language `no` as false and 12:30 as 750."""
    if isinstance(node, yaml.MappingNode):
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            # To YAML, a template's `{{date}}` is a mapping whose key is a mapping.
            return source[node.start_mark.index : node.end_mark.index].strip()
        return {str(key.value): _value(value, source) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, source) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        return None
    if node.style:
        return node.value
    if number := _NUMBER.fullmatch(node.value):
        return float(node.value) if number[2] else int(node.value)
    return dict(_WORDS).get(node.value.lower(), node.value)
