"""What the hardware can run in half, and what that costs."""
