"""The description of a memory curve's half-life, for the report and for a library result."""

from backflow.report.formatting import format_count, format_number
from backflow.stats import half_lives
from backflow.stats.labels import Record


def describe_half_life(curve: Record) -> str:
    """Return the predicate of a sentence about one row of `estimate_half_lives`."""
    horizon, bounds = curve["horizon"], (curve["ci_low"], curve["ci_high"])
    low, high = (format_number(bound) if bound <= horizon else f"beyond {horizon}" for bound in bounds)
    lower_bound_note = f" (the half-life's lower bound is {low})" if curve["ci_low"] <= horizon else ""
    outcomes = {
        half_lives.DECAYS: f"has a half-life of {format_number(curve['half_life'])} steps [{low}, {high}]",
        half_lives.PERSISTS: f"did not decay to one half within {format_count(horizon, 'step')}{lower_bound_note}",
        half_lives.NOT_EXPONENTIAL: "has no half-life, because its curve is not an exponential decay",
        half_lives.SHORT_HORIZON: f"needs a horizon above {horizon} to show whether it has a half-life",
        half_lives.NO_EFFECT: "shows no effect at h = 0",
        half_lives.TOO_FEW: "has too few repeats for an estimate of its half-life",
    }
    return outcomes[curve["outcome"]]
