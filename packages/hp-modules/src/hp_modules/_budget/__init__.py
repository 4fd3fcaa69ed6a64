"""`activation_budget`: where layers are checkpointed, keeping as much of their work as the memory allows."""
