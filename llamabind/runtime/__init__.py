"""Start-up, devices, logging and the lifetime of native objects."""
