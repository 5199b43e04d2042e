"""Tool definitions, and running the calls that a model makes."""
