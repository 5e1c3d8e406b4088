"""Speed and memory, as ratios in one run, on random stand-ins of the published size."""
