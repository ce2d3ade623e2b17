"""What a call's result depends on besides its input and its skill, and which version that has.

A batch records these, so that it does not go on with another model, index, tool or called skill.
"""

import asyncio
import hashlib
from pathlib import Path

from pharia_skill.csi import (
    ChunkRequest,
    DocumentPath,
    EmbeddingRequest,
    InvokeRequest,
    SearchRequest,
)
from pharia_skill.csi.skills import SkillRequest
from pharia_skill.csi.wire import Json, dumps, encode

from ..calls.access import Grants
from ..config.models import ModelSettings, embedding_alias
from ..documents.entries import Collection
from ..errors import HostError
from .operations import Services

# What decides a model's replies. Its address and its token do not.
_MODEL_KEYS = {"source", "revision", "format", "temperature", "top_p", "top_k", "document_window"}


def dependencies(request: object) -> list[str]:
    """Each is a kind and a name, such as `collection team/notes`."""
    match request:
        case SearchRequest(index_path=path, rerank=model):
            found = [f"collection {path.namespace}/{path.collection}"]
            return [*found, f"model {model}"] if model else found
        case DocumentPath():
            return [f"collection {request.namespace}/{request.collection}"]
        case InvokeRequest():
            return [f"tool {request.name}"]
        case SkillRequest():
            return [f"skill {request.name}"]
        case EmbeddingRequest():
            return [f"model {embedding_alias(request.model)}"]
        case ChunkRequest():
            return [f"model {request.params.model}"]
    return [f"model {model}"] if (model := getattr(request, "model", None)) else []


def model_identity(model: ModelSettings) -> Json:
    return model.model_dump(include=_MODEL_KEYS, exclude_none=True)


async def version(services: Services, grants: Grants, dependency: str) -> str:
    """A hash, which is the same for all that is missing or not granted."""
    try:
        found = await _describe(services, grants, *dependency.partition(" ")[::2])
    except HostError as error:
        if error.kind in ("transient", "host"):
            raise
        found = None
    return hashlib.sha256(dumps(found).encode()).hexdigest()[:32]


async def _describe(services: Services, grants: Grants, kind: str, name: str) -> Json:
    match kind:
        case "model" if model := services.settings.models.get(name):
            grants.require_model(name)
            files = [] if model.url else await asyncio.to_thread(_stamps, model.source)
            return [model_identity(model), files]
        case "model":
            # A built-in alias, which an upgrade may point at another model.
            grants.require_model(name)
            return services.inference.source(name)
        case "collection":
            collection = Collection(*name.partition("/")[::2])
            grants.require_documents(collection.namespace)
            return await services.documents.revision(collection)
        case "tool":
            tools = await services.tools.list_tools(grants.namespace)
            return next((encode(tool) for tool in tools if tool.name == name), None)
        case "skill":
            return (await services.find_skill(grants.namespace, name)).digest
    return None


def _stamps(source: str) -> list[tuple[str, int, int]]:
    """Of a checkpoint that is named by its path, since other weights may be put there."""
    path = Path(source).expanduser()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(f.name, (s := f.stat()).st_size, s.st_mtime_ns) for f in files if f.is_file()]
