"""Executes the scalar code of a planned module with a launch's arguments, to check its accesses and count its work."""
