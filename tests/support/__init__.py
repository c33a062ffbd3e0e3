"""Building small models, and running them with plain TensorFlow."""
