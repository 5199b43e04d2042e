"""The prefix cache: sequences in the KV cache, in RAM and on disk."""
