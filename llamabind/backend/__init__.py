"""Every use of the C API above `files`, behind typed values. Its callers keep the model alive."""
