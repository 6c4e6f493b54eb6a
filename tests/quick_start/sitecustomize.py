"""Python runs this first in each process of a test's cluster. Most of a cluster's start is imports."""

import gc
import sys

# Only the tests' own tools need these, but Ray, numba and others import them wherever they are installed.
for name in "chardet", "pandas", "pyarrow", "scipy", "sklearn":
    sys.modules[name] = None  # which is how Python marks a module as absent

# Imports set off one full collection after another, and leave nothing for them to find.
young, middle, _ = gc.get_threshold()
gc.set_threshold(young, middle, 1000)
