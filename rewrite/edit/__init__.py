"""Changes to a model that leave it valid. The passes are built from these."""
