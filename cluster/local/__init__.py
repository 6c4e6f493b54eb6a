"""What `baton serve` starts on one host: its supervisor, Ray and Redis."""
