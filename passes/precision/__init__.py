"""The passes that choose each op's dtype, and carry the choice out."""
