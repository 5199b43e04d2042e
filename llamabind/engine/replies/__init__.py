"""A request's output, on its way from the worker to the caller."""
