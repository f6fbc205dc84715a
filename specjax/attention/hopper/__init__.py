"""Mosaic GPU kernels for Hopper. On a CPU they run in the interpreter."""
