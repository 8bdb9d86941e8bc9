"""From torch.profiler's traces to a pipeline's times.

events      one file, streamed into columns
passes      one rank's steps, cut into passes
pipelines   which ranks form a pipeline, and the schedules that their passes could be
timing      each stage's times, the transfers, and the time outside the pipeline
"""
