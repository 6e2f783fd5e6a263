"""Tools for checking a model, as opposed to running it."""
