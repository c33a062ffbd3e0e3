"""One editable form for a model's top-level graphs and function bodies. Private."""
