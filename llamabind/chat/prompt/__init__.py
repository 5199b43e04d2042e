"""Turns chat messages into the tokens of a prompt."""
