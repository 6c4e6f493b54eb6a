"""`python -m batonserve` is the `baton` command."""

from batonserve.cluster.cli.main import main

main()
