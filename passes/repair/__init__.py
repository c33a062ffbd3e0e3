"""The passes that make a model right in float32, before any of it becomes half."""
