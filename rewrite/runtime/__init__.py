"""Running models in a subprocess: to calibrate, compare and time them."""
