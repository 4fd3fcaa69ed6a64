"""Writes a job for a trainer. Each draft is read back by that trainer's own reader, so it is priced as it will run."""
