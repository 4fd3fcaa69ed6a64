"""Searches that price several variants of a job and pick one."""
