"""The Hydra boundary: from a command line to validated, typed configs."""
