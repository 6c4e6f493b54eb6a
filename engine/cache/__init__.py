"""The paged KV cache: its groups, its pool of blocks, the prefix cache, the swap space and the disk cache."""
