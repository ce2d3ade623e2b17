"""What a parser finds in a reply."""

from dataclasses import dataclass

from pharia_skill.csi.inference import Reasoning, ToolCallChunk


@dataclass(frozen=True)
class Content:
    """Text for the user, and where it starts in all that the model wrote."""

    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


Piece = Content | Reasoning | ToolCallChunk
