"""The state that ingresses and workers share: reports, claims and the prefix index."""
