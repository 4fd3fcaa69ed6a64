"""Time, memory and traffic of the operators and of whole training steps, beside their peers."""
