"""The mesh of devices, where tensors lie on it, and the graph as one of its ranks runs it."""
