"""The operators, one module for each family: checks, geometry, and calls into a back end."""
