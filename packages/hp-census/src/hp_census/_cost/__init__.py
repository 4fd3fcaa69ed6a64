"""Stage 5: models the time of a step, from the launches in its profile and the links that its layout uses.

docs/census-internals.md gives the rules, and says how well they match published step times.
"""
