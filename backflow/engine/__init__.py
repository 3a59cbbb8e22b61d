"""Execution of repeats on a model and its optimizers."""
