"""Run a skill in your own interpreter, against a running host."""
