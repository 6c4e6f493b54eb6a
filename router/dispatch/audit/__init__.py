"""Finds workers whose bits are wrong, by having others compute a few finished answers again."""
