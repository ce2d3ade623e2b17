"""The base of every table in `config.toml`."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Keys are kebab-case in files and snake_case in Python. An unknown key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        validate_default=True,
    )
