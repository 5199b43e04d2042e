"""`Engine`: scheduling, the prefix cache, chat and constraints."""
