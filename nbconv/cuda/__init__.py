"""The CUDA back end. It is imported when the first device array arrives."""
