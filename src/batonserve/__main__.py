"""`python -m batonserve` is the `baton` command."""

from batonserve.cluster.cli import main

main()
