"""A report as people read it: in a terminal, or as a page."""
