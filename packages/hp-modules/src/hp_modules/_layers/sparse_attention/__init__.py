"""DeepSeek-V4's attention over lists of keys."""
