"""What the server does with each field of each protocol. docs/server.md explains the three kinds."""
