"""A model's backward passes, its training steps, and what they write."""
