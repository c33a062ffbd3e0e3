"""The passes, grouped by subject. `pipeline` gives their order."""
