"""Defines tools, and runs the calls that a model makes."""
