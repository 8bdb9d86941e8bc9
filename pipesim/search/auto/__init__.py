"""The searches that one scenario can ask for: its schedule, or its split."""
