"""`[models.ALIAS]`: what each model name stands for."""

from .section import Section

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class ModelSettings(Section):
    """`source` is a hub id or a folder; with `url`, it is the model's name on that server."""

    source: str
    format: str | None = None
    url: str | None = None
