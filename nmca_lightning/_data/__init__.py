"""Paired views in memory or on disk, batches of their rows, and which rows are held out."""
