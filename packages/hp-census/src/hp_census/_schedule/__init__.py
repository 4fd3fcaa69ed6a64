"""Stage 4: cuts a trace into a profile of each layer, and composes those by pipeline stage and micro-batch.

docs/census-tracing.md says which jobs are composed, and which are read from a full trace.
"""
