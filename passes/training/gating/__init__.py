"""The ways to hold back what a skipped training step would have done."""
