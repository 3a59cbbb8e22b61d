"""Submission of jobs to SLURM."""
