"""Carries a trainer's weights to the workers, and from one worker to the next."""
