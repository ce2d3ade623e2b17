"""The host's one implementation of the CSI."""
