"""Prices several jobs to answer one question: --fit, --search, or how to make a job fit."""
