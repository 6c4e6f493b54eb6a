"""Benchmarks. They may import anything, and only the command line imports them."""
