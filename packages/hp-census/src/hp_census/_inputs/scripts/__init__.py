"""Reads a job from the shell script that launches it. Nothing in a script is ever run."""
