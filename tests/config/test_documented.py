import re
import tomllib
from pathlib import Path

from pharia_host.config import pharia_engine
from pharia_host.config.namespaces import NamespaceFile
from pharia_host.config.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"


def test_every_key_is_on_the_configuration_page():
    schema = Settings.model_json_schema()
    keys = {key for table in [schema, *schema["$defs"].values()] for key in table["properties"]}
    named = set(re.findall(r"`\[?([a-z-]+)", (DOCS / "configuration.md").read_text()))
    assert (keys | pharia_engine.KEYS) - named == set()


def test_the_examples_for_deploying_are_valid():
    blocks = re.findall(r"```toml\n(.*?)```", (DOCS / "deploying.md").read_text(), re.DOTALL)
    assert blocks
    for table in map(tomllib.loads, blocks):
        (Settings if "namespaces" in table else NamespaceFile).model_validate(table)
