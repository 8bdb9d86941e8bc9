"""The HTML report, and cells of notebooks."""
