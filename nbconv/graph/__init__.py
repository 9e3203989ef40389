"""Traces a function into a graph, simplifies that, and plans it as one program."""
