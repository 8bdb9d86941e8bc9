"""`compare`: the tensors of real runs, as their frameworks hold them."""
