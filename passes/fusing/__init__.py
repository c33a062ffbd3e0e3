"""Replacing a training step's layers, forward and backward, and its updates with fewer and faster ops."""
