"""OpenAI's HTTP API, as a translation onto the CSI."""

from .routes import router

__all__ = ["router"]
