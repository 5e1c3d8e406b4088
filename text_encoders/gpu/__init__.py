"""The GPU runner: where the weights are, how they get there, and how they multiply."""
