"""The ways to compute a checkpoint. `loading` picks the fastest one that is right for it."""
