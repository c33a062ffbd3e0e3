"""Adding, retyping and removing variables, in every place where a model records them."""
