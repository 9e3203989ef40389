"""Sums of products: convolution, its gradients and GEMM."""
