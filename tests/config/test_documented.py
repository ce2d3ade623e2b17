import re
import tomllib
from pathlib import Path

from pharia_host.config.layers import PHARIA_ENGINE_KEYS
from pharia_host.config.namespaces import NamespaceFile
from pharia_host.config.settings import Settings
from tests.support.registries import key_pair

DOCS = Path(__file__).parents[2] / "docs"


def keys_on(*pages):
    text = "".join((DOCS / page).read_text() for page in pages)
    return set(re.findall(r"`\[?([a-z-]+)", text))


def test_every_key_is_on_the_page_of_the_configuration_or_the_limits():
    schema = Settings.model_json_schema()
    keys = {key for table in [schema, *schema["$defs"].values()] for key in table["properties"]}
    assert keys - keys_on("configuration.md", "limits.md") == set()


def test_every_key_of_pharia_engine_is_explained():
    assert PHARIA_ENGINE_KEYS - keys_on("configuration.md", "moving-from-pharia.md") == set()


def test_the_examples_for_deploying_are_valid(tmp_path, monkeypatch):
    key_pair(tmp_path, "cosign")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```toml\n(.*?)```", (DOCS / "deploying.md").read_text(), re.DOTALL)
    assert blocks
    for table in map(tomllib.loads, blocks):
        (Settings if "namespaces" in table else NamespaceFile).model_validate(table)
