"""Dask and autograd. Each is imported only when one of its arrays arrives."""
