"""The cases that each operator must pass, and how a back end is compared with the reference."""
