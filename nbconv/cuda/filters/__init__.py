"""Filters, a tile at a time: one launch for each pass, in which a thread loops over the taps of one output."""
