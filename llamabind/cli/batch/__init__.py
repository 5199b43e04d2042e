"""`llamabind batch`."""
