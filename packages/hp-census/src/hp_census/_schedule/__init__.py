"""Stage 4: cuts a trace into a profile of each layer, and lists the events of each rank's step.

docs/census-internals.md says which jobs are composed, and which are read from a full trace.
"""
