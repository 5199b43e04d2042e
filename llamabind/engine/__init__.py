"""`Engine`. Each folder's code runs on one kind of thread; docs/architecture.md has the table."""
