"""The real host CSI, for tests of skills."""
