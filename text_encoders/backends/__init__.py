"""Where the weights are and how they multiply. A backend is made for one pass."""
