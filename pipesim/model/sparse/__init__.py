"""Sparse inputs, weights and gradients, and the recommendation models that use them."""
