"""One archive that checks and times the product on a GPU machine with no network."""
