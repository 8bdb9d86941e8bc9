"""`import`: the scenario of a job that exists already."""
