"""The definition of the measurement. Independent of Hydra, files and images."""
