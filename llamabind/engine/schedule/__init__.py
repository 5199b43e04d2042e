"""Pure logic, on the worker's thread: which tokens run next, and which are cached."""
