"""`[engine]`: where and how local models run."""

from .section import Section


class EngineSettings(Section):
    device: str = "auto"
