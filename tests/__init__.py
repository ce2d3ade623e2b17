"""The project's tests, laid out like its rooms."""
