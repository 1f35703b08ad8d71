"""Proofs of robustness: read a model's graph, bound it, and check the result."""
