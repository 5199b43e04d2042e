"""On the preparing threads: from a checked request to a task."""
