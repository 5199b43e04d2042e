"""Anthropic's requests and answers."""
