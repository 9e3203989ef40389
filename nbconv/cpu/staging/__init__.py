"""Copying boxes of any array to and from scratch, with padding, conversion and prefetching."""
