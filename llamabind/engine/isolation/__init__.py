"""`IsolatedEngine`: an `Engine` in a child process."""
