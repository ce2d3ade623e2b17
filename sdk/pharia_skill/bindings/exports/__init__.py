"""The interfaces that a skill exports."""
