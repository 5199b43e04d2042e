"""Constraining a model's reply, and parsing it into reasoning, text and tool calls."""
