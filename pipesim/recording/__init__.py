"""Start a user's program unchanged, record its first steps, and stop it.

`launcher` runs in pipesim's process. `startup` and `hooks` run inside the program, whose Python may
be older than pipesim's and have nothing but PyTorch and NumPy.
"""
