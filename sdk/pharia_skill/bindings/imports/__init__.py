"""The interfaces that a skill imports."""
