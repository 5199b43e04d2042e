"""The HTTP side of each route."""
