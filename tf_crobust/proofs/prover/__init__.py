"""Find proofs: ranges of pixels, bounds through a network, and the search over cells."""
