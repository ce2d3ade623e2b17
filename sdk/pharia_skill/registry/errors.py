"""How talking to a registry fails."""


class RegistryError(Exception):
    """The message is one line, and holds no credential."""
