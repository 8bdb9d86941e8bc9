"""From measured differences to a verdict and a cause, wherever the tensors came from."""
