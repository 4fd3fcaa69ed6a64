"""Contracts: operators that stand in for vendor kernels on a machine without an NPU.

A contract computes nothing. It returns tensors of the shapes that the kernel returns, and saves what the kernel's
backward takes. docs/contracts.md lists them.
"""
