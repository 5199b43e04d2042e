"""Constrains a model's reply, and parses it into reasoning, text and tool calls."""
