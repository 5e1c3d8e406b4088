"""Each architecture's forward pass, in plain torch. A runner does the steps that cost time."""
