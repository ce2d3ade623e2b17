"""A skill of each kind that runs the code it is sent, so that few builds serve many tests."""
