"""One adapter for each WIT version, from its functions to the `Csi` and from `Skill` to its own."""
