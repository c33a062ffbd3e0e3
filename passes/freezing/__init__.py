"""Weights as constants: which variables become one, where each is stored, and the fusions that they allow."""
