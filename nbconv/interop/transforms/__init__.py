"""What PyTorch and JAX share: a call as a graph holds it, and its shapes, derivatives and batching. Imports neither."""
