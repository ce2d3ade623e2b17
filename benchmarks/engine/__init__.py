"""The engine beside other servers. See `__main__`."""
