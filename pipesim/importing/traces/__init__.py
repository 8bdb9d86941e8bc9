"""From torch.profiler's traces to a pipeline's times.

stream      one file, read a piece at a time
events      its events as columns
passes      one rank's steps, cut into passes
pipelines   which ranks form a pipeline, and the schedules that their passes could be
timing      each stage's times, the transfers, and the time outside the pipeline
replay      the scenario that has those times
fitting     a job whose layers are scaled to them
"""
