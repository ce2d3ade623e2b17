"""GGUF files: which ones a source means, and the tokenizer and template that they hold."""

import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path, PurePosixPath

from pharia_skill.build import BuildError
from pharia_skill.build.cache import cached, digest
from pharia_skill.children import run_guarded
from pharia_skill.disk import cache_dir

from ..engine.client import ENVIRONMENT
from ..engine.jobs import gguf_parts
from ..engine.networks import ggml
from .checkpoints import BadModel, ModelFiles, open_files, tokenizer_file

UNPACKED_VERSION = 1
UNPACKED_KEPT = 32
# What llama.cpp takes for a head that drafts tokens for the model beside it.
_DRAFT_HEAD = re.compile("(mtp|dflash|eagle3|dspark)-")


@dataclass(frozen=True)
class Gguf:
    """`name` is that of the file within `files`, or of its first part."""

    files: ModelFiles
    name: str

    def fetch(self) -> Path:
        if importlib.util.find_spec("llama_cpp") is None:
            raise BadModel(
                f"'{self.name}' is a GGUF file, which needs the extra `gguf`. Install it as you "
                'did the host, for example with: pip install ".[host,gguf]"'
            )
        first, *_ = [self.files.require(str(part)) for part in gguf_parts(PurePosixPath(self.name))]
        return first

    def unpack(self, tokenizer: str | None) -> Path:
        """A folder with what a checkpoint has beside its weights. `tokenizer` replaces its own."""
        given = [tokenizer_file(open_files(tokenizer))] if tokenizer else []
        file = self.fetch()
        inputs = [
            (str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in (*gguf_parts(file), *given)
        ]
        key = repr((UNPACKED_VERSION, version("llama-cpp-python"), inputs))
        try:
            return cached(
                cache_dir() / "gguf",
                digest([key]),
                lambda folder: self._run_unpack(file, folder, *given),
                UNPACKED_KEPT,
            )
        except BuildError as error:
            raise BadModel(str(error)) from None

    def _run_unpack(self, *paths: Path) -> None:
        command = [sys.executable, "-P", "-m", f"{ggml.__name__}.unpack", *map(str, paths)]
        status, output = run_guarded(command, env=ENVIRONMENT | dict(os.environ))
        if status:
            said = output.rpartition("\n")[2] or f"signal {-status}"
            known = status == 1 and "Traceback" not in output
            raise BadModel(
                f"'{self.name}' {said}" if known else f"llama.cpp failed on '{self.name}': {said}"
            )


def open_source(source: str, revision: str | None = None) -> ModelFiles | Gguf:
    """A file, or a folder or repository with `:QUANT`, is GGUF. So is one that has only that."""
    path = Path(source).expanduser()
    if path.is_file():
        return _local(source, path)
    place, colon, wanted = source.rpartition(":")
    if path.is_dir() or not colon:
        if source.lower().endswith(".gguf") and not path.is_dir():
            raise BadModel(
                f"There is no file '{source}'. For one on the hub, write OWNER/REPO:QUANT."
            )
        place, wanted = source, ""
    files = open_files(place, revision)
    if not wanted and files.names("*.safetensors"):
        return files
    # A projector for images, or a matrix for quantising, comes in the same format.
    names = [name for name in files.names("*.gguf") if not re.search("mmproj|imatrix", name)]
    models = [n for n in names if n == wanted or not _DRAFT_HEAD.search(PurePosixPath(n).name)]
    firsts = sorted({str(gguf_parts(PurePosixPath(name))[0]) for name in models or names})
    if not wanted and not firsts:
        return files
    return Gguf(files, _choose(place, firsts, wanted))


def _local(source: str, path: Path) -> Gguf:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadModel(
                f"'{source}' is no GGUF file. Name a GGUF file, or the folder that holds "
                "config.json and the safetensors."
            )
    # Not resolved: in the hub's cache a file is a link, whose target has lost its name.
    folder = path.absolute().parent
    return Gguf(ModelFiles(str(folder), folder), gguf_parts(path)[0].name)


def _choose(place: str, names: list[str], wanted: str) -> str:
    """By the file's name, or by the end of it."""
    if not names:
        raise BadModel(f"'{place}' has no GGUF file. Leave out ':{wanted}' to load safetensors.")
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d+-of-\d+)?(\.gguf)?$", re.IGNORECASE)
    found = [name for name in names if not wanted or ending.search(name)]
    # Some repositories have both model-Q4_K_M and model-UD-Q4_K_M.
    stems = {name: ending.sub("", name) for name in found}
    found = [
        name for name in found if all(stem.startswith(stems[name]) for stem in stems.values())
    ] or found
    if len(found) == 1:
        return found[0]
    listed = ", ".join(found or names)
    if not wanted:
        raise BadModel(f"'{place}' has several GGUF files: {listed}. Choose one as {place}:QUANT.")
    many = "several GGUF files" if found else "no GGUF file"
    raise BadModel(f"'{place}' has {many} for '{wanted}'. After the colon, name one of: {listed}.")
