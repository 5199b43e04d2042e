"""On the caller's thread: checking a request's arguments, and last its answer."""
