"""Holds the census to step times and peaks that other people published. docs/census-accuracy.md has the result."""
