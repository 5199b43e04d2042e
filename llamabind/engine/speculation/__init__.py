"""Speculative decoding: drafting several tokens, and verifying them in one step."""
