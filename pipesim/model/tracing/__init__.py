"""Any PyTorch module as the graph. `source.build` is the way in, and all of it needs torch."""
