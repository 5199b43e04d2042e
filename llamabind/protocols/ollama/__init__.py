"""Ollama's requests and answers."""
