"""Filters. A task takes one tile through all the passes of every term, in scratch, and stores the result."""
