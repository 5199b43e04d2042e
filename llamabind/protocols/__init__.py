"""OpenAI's and Anthropic's requests as the engine's, with no HTTP. The server and `batch` share it."""
