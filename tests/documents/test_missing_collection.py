import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pharia_host.config.settings import Settings
from pharia_host.documents.entries import Collection
from pharia_host.documents.service import how_to_add
from tests.support.hosts import running_host
from tests.support.model_servers import model_server, says

EXAMPLES = Path(__file__).parents[2] / "skills"


@pytest.mark.services
def test_the_command_that_ask_advises_works_as_pasted_in_another_folder(tmp_path):
    folder = tmp_path / "Ann's host"
    shutil.copytree(EXAMPLES / "documents", folder / "skills" / "documents")
    shutil.copy(EXAMPLES / "ask.py", folder / "skills")
    question = {"question": "How many steps does the lighthouse have?"}
    with model_server() as model:
        model.script(says("Many."), says('{"answer": "steps"}'))
        config = f'''models.default = {{ source = "big", url = "{model.url}" }}
        indexes.default.max-tokens = 100'''
        with running_host(folder, config=config) as host:
            command = host.run("ask", question).text.partition("run: ")[2]
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            env = {**os.environ, "PATH": path}
            subprocess.run(command, shell=True, cwd=tmp_path, env=env, check=True)
            assert "lighthouse.html" in host.run("ask", question).json()["sources"]


def test_the_command_has_the_hosts_folder_and_embedding_model(tmp_path):
    settings = Settings(data_dir=tmp_path / "my data", models={"embedding": "acme/embedder"})
    command = how_to_add(Collection("team", "notes"), settings).partition("run: ")[2]
    assert shlex.split(command)[3:] == [
        *("team/notes", "FOLDER", "--data-dir", str(tmp_path / "my data")),
        *("--model", "embedding=acme/embedder"),
    ]


def test_a_host_with_tokens_names_none_of_its_paths(tmp_path):
    access = {"tokens": {"app": {"secret": "a-long-enough-secret", "admin": True}}}
    advice = how_to_add(Collection("team", "notes"), Settings(data_dir=tmp_path, access=access))
    assert advice.endswith("pharia-host index add team/notes FOLDER")
