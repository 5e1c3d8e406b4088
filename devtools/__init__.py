"""What the tests, the demo and the benchmark share. Not part of the installed package."""
