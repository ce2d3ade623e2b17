"""`[indexes.NAME]`: how documents are cut and embedded."""

from .section import Section


class IndexSettings(Section):
    model: str = "embedding"
