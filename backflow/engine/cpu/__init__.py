"""Faster CPU implementations of a job's layers. They change only rounding; see docs/speed.md.

Each choice depends only on shapes, never on a timing, so rows are bitwise reproducible.
"""
