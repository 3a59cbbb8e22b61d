#!/bin/sh
# Writes the report of the paper's grid from the stored results. For another output directory, add out=DIR.
exec python -m backflow.aggregate out=outputs/paper "$@"
