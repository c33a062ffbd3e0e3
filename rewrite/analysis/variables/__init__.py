"""Which variables a model has, and what it does with them."""
