"""Loading and unloading the models of an app."""
