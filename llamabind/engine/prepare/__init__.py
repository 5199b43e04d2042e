"""Turns a checked request into a task. This runs on the preparing threads."""
