"""What runs inside the recorded program. It imports nothing from the rest of pipesim."""
