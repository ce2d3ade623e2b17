"""The `pharia-host` command."""
