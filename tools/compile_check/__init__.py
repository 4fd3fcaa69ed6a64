"""Compile every Triton kernel for the real chips, on a host that has none of them."""
