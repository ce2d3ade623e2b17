"""The document index."""
