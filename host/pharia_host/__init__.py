"""The host: runs skills in a sandbox and implements the CSI with local inference."""
