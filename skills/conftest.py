import pytest


@pytest.fixture(scope="session")
def host_settings(tmp_path_factory):
    """The examples are tested on the smallest model, and away from the real document index."""
    from pharia_host.config.settings import Settings

    models = {"default": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    return Settings(models=models, data_dir=tmp_path_factory.mktemp("data"))
