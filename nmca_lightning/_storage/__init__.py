"""Checkpoints as named arrays and plain values. Nothing here knows of Lightning or runs code."""
