"""Check stored results against the model and the examples."""
