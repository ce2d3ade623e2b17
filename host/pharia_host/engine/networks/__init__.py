"""The ways to compute a checkpoint. `registry` picks the fastest one that is right for it."""
