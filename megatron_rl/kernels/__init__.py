"""The fused vocab-parallel head and packed attention."""
