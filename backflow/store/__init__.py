"""Shards, checkpoints and sweep records: the only package that depends on the file layout under `out`."""
