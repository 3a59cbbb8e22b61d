"""`backflow.measure` and its result: the measurement on a user's model and optimizer."""
