"""A worker of several ranks: tensor, expert and data parallelism."""
