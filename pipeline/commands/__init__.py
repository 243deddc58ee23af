"""One module for each of `pipeline`'s commands."""
