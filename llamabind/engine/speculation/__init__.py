"""Guessing several tokens ahead, and checking the guess in one step."""
