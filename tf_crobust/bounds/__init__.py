"""Proofs of robustness: pixel ranges over a cell, bounds through a network, and their search."""
