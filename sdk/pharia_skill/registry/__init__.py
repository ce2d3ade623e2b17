"""Skills in OCI registries: push, resolve and pull."""


class RegistryError(Exception):
    """The message is one line, and holds no credential."""
