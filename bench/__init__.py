"""Races against other libraries (`python -m bench`), and the pytest-benchmark suite."""
