"""Launchers start the processes that run jobs, locally or on a cluster."""
