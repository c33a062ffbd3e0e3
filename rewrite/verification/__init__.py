"""Running a rewrite against its float32 reference, and pinning ops until it holds."""
