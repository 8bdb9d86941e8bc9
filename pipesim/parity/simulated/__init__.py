"""`verify`: the simulated pipeline beside the unsplit model."""
