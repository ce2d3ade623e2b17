"""The files of a model, in a folder or on the Hugging Face hub.

A file is fetched when a reader first asks for it, so nothing else in a repository is downloaded.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    set_client_factory,
    snapshot_download,
)
from huggingface_hub.utils._http import hf_request_event_hook
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from pharia_skill import http_clients

from ..errors import Unavailable

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")

Floats = NDArray[np.float32]
_BESIDE_THE_TOKENIZER = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
)


def _hub_client() -> http_clients.Client:
    if http_clients.is_this_machine(constants.ENDPOINT):
        # Xet has a client of its own, which would send a mirror's token to a proxy.
        constants.HF_HUB_DISABLE_XET = True
    hooks = {"request": [hf_request_event_hook]}
    return http_clients.client(event_hooks=hooks, follow_redirects=True, timeout=None)


set_client_factory(_hub_client)


class BadModel(Unavailable):
    """A model's files cannot be had or used."""


@dataclass(frozen=True)
class ModelFiles:
    """`on_hub` has the size of each file in the repository, and is empty for a plain folder."""

    source: str
    folder: Path
    on_hub: Mapping[str, int] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return name in self.on_hub or self._path(name).is_file()

    def names(self, pattern: str) -> list[str]:
        """Of a plain folder, only the files at the top count."""
        names = self.on_hub or (file.name for file in self.folder.iterdir())
        return [name for name in names if fnmatch(name.lower(), pattern)]

    def find(self, name: str) -> Path | None:
        """The file on disk, downloaded if need be, or `None` if the model has no such file."""
        path = self._path(name)
        if path.is_file():
            return path
        if name not in self.on_hub:
            return None
        level = logging.INFO if name.endswith((".safetensors", ".gguf")) else logging.DEBUG
        log.log(level, "Downloading %s of %s (%.0f MB)", name, self.source, self.on_hub[name] / 1e6)
        with _hub_failures(self.source):
            # A snapshot is named for its commit, so all files come from the same one.
            hf_hub_download(self.source, name, revision=self.folder.name)
        return path

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise BadModel(f"'{self.source}' has no {name}.")

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.require(name).read_bytes())
        except (OSError, ValueError) as error:
            raise BadModel(f"{name} of '{self.source}' cannot be read: {error}") from None

    def table(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """The JSON object in a file. A file that may be absent gives an empty one."""
        if not required and not self.has(name):
            return {}
        content = self.json(name)
        if not isinstance(content, dict):
            raise BadModel(f"{name} of '{self.source}' does not hold a JSON object.")
        return content

    def _path(self, name: str) -> Path:
        # Names come from the model's own files too.
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise BadModel(f"'{self.source}' refers to {name}, which is outside its folder.")
        return self.folder / relative


def open_files(source: str, revision: str | None = None) -> ModelFiles:
    """A folder wins over a hub id of the same name. A cached model needs no network."""
    path = Path(source).expanduser()
    if path.is_dir():
        return ModelFiles(source, path.resolve())
    if path.exists():
        raise BadModel(f"'{source}' is a file. Name the folder that holds it.")
    if not _HUB_ID.fullmatch(source):
        raise BadModel(f"There is no folder '{source}', and it is not a hub id (owner/name).")
    with suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError, ValueError):
        return _listed(source, revision, _snapshot(source, revision, offline=True))
    with _hub_failures(source):
        folder = _snapshot(source, revision, offline=False)
    try:
        return _listed(source, revision, folder)
    except errors.CachedRepoTreeNotFoundError:
        # The hub is out of reach, and another program filled the cache.
        return ModelFiles(source, folder)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _snapshot(source: str, revision: str | None, *, offline: bool) -> Path:
    """Pins the commit and caches its list of files. Only config.json is fetched."""
    folder = snapshot_download(
        source,
        revision=revision,
        allow_patterns=["config.json"],
        local_files_only=offline,
        tqdm_class=_NoBar,
    )
    return Path(folder)


def _listed(source: str, revision: str | None, folder: Path) -> ModelFiles:
    tree = get_cached_repo_tree(source, revision=revision)
    return ModelFiles(source, folder, {entry.path: entry.size for entry in tree})


@contextmanager
def _hub_failures(source: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise BadModel(
            f"'{source}' is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise BadModel(f"'{source}' has no such revision on the hub.") from None
    except errors.RepositoryNotFoundError:
        raise BadModel(
            f"'{source}' is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's client lets through those of its HTTP library.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BadModel(
            f"'{source}' is not a folder, is not in the cache and could not be downloaded "
            f"({cause.rstrip('.')}). Check the spelling, the network and HF_TOKEN."
        ) from error


def fetch_tokenizer(files: ModelFiles) -> None:
    """Put the tokenizer, the chat template and the stop tokens on disk."""
    tokenizer_file(files)
    for name in _BESIDE_THE_TOKENIZER:
        files.find(name)


def tokenizer_file(files: ModelFiles) -> Path:
    if path := files.find("tokenizer.json"):
        return path
    raise BadModel(
        f"'{files.source}' has no tokenizer.json. Write one with transformers: "
        "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)."
    )


def fetch_weights(files: ModelFiles, inside: str = "") -> None:
    """Put the safetensors of the model in the subfolder `inside` on disk."""
    folder = PurePosixPath(inside)
    index = str(folder / "model.safetensors.index.json")
    if files.find(single := str(folder / "model.safetensors")):
        return
    if not files.has(index):
        raise BadModel(
            f"'{files.source}' has no {single}. Only safetensors and GGUF files are loaded, "
            "since pickled weights can run code."
        )
    for shard in sorted(set(files.table(index).get("weight_map", {}).values())):
        files.require(str(folder / shard))


def read_tensors(files: ModelFiles, name: str) -> dict[str, Floats]:
    """A small safetensors file, such as a head, in float32."""
    try:
        stored = deserialize(files.require(name).read_bytes())  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise BadModel(f"{name} of '{files.source}' cannot be read: {error}") from None
    tensors = {}
    for key, tensor in stored:
        if tensor["dtype"] == "BF16":
            # numpy has no bfloat16, which is the upper half of a float32.
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif dtype := {"F16": "<f2", "F32": "<f4", "F64": "<f8"}.get(tensor["dtype"]):
            values = np.frombuffer(tensor["data"], dtype).astype(np.float32)
        else:
            raise BadModel(f"{key} in {name} of '{files.source}' does not hold floats.")
        tensors[key] = values.reshape(tensor["shape"])
    return tensors
