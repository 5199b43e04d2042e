"""Turns messages and tools into a prompt, and a reply into text, reasoning and tool calls.

Nothing in this package depends on the engine.
"""
