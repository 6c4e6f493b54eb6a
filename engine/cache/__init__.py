"""The paged KV cache: its groups, its pool of blocks, the prefix cache and the swap space."""
