"""Model, Context, Batch and Sampler: the thin binding."""
