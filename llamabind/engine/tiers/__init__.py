"""The prefix cache beyond the pool: sequences in RAM and on disk."""
