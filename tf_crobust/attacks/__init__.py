"""The attacks of an evaluation: one family a file, on one engine. Nothing here does I/O."""
