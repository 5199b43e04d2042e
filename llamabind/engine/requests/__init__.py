"""A request's keywords, checked on the caller's thread."""
