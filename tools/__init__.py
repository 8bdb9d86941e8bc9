"""For maintainers. Nothing here is in the wheel."""
