"""One file for each family of models. `table.py` lists them."""
