"""Kernels for Hopper alone, in Gluon, which leaves layouts, shared memory and the order of copies to us."""
