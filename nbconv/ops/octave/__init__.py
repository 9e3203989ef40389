"""Octave convolution."""
