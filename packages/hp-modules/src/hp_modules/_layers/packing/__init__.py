"""Keeping packed samples apart."""
