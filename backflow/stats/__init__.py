"""Statistical functions that take and return data frames. This package does not import torch."""
