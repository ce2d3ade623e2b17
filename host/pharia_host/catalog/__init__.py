"""Which skills exist, and where their bytes come from."""
