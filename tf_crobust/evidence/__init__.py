"""Witnesses, and the independent code that checks witnesses and proofs."""
