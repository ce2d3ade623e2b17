"""Calls that are stored before they run, and so outlast their connection and their host."""
