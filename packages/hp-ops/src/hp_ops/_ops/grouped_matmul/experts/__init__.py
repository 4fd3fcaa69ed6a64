"""A whole layer of SwiGLU experts, for the GroupedExperts factory."""
