"""The passes that scale the loss, and skip a step whose gradients overflow."""
