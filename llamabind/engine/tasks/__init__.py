"""What each kind of request does with its logits. This runs on the worker's thread."""
