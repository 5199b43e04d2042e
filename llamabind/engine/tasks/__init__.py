"""On the worker's thread: what each request does with its logits."""
