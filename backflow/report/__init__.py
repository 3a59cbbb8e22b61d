"""Tables, figures and the HTML page. This package does not import torch."""
