"""Pallas kernels for TPU. On a CPU they run in the interpreter."""
