"""Check stored proofs, with a second reading of each step of the prover."""
