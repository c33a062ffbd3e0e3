"""Weights as constants: which variables may become one, where it is stored, and how oneDNN gets to keep it packed."""
