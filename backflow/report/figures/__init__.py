"""Figures. Each `plot_` function returns a matplotlib Figure without changing pyplot's state."""
