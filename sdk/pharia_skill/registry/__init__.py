"""Skills in OCI registries: push, resolve and pull."""
