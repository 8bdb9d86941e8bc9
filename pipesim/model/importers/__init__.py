"""Models and weights in other programs' files."""
