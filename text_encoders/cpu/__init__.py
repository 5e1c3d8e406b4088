"""The CPU runner, and its kernels."""
