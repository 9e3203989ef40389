"""The innermost loops, which keep a tile of sums in registers."""
