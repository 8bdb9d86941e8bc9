"""Operators with no backward pass, which imported inference graphs need."""
