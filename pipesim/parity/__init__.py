"""Compare with the reference, judge whether that could have failed, and name the cause.

`simulated` runs a scenario with tensors, and `real` reads the tensors of a user's own programs.
Both hand the same kind of evidence to `diagnosis`.
"""
