"""The status of jobs and sweeps."""
