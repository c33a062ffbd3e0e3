"""The passes, one to a file, and their helpers. `pipeline` gives the order."""
