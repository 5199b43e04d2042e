"""The prefix cache: sequences in the KV pool, in RAM and on disk."""
