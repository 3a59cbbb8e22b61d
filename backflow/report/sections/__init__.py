"""The page's sections. Each back-flow section is built from a `WitnessAnalysis`."""
