"""Reading a plan, and finding the modules that it names."""
