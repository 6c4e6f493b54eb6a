"""A chat as the text of a prompt."""
