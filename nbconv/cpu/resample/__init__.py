"""Pooling, unpooling, interpolation, columns and indices."""
