"""The CPU kernel set: loops compiled by numba, whose order of summation is the one written down."""
