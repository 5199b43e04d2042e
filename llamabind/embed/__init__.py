"""`Embedder`, `Reranker` and `Classifier`."""
