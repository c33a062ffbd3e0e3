"""Read-only questions about a model. An answer is stale once the model is edited."""
