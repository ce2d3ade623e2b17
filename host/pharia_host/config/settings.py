"""All settings, as one value."""

from pathlib import Path

from pydantic import Field

from .documents import IndexSettings
from .engine import EngineSettings
from .limits import Limits
from .models import ModelSettings
from .namespaces import NamespaceSettings
from .section import Section


class Settings(Section):
    bind: str = "127.0.0.1"
    port: int = 8081
    data_dir: Path = Field(default_factory=lambda: Path.home() / ".local/share/pharia-local")
    cache_dir: Path = Field(default_factory=lambda: Path.home() / ".cache/pharia-local")
    drafts: bool | None = None
    limits: Limits = Field(default_factory=Limits)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    models: dict[str, ModelSettings] = {}
    indexes: dict[str, IndexSettings] = {}
    index_url: str | None = None
    namespaces: dict[str, NamespaceSettings] = {}
