"""The two encoders, built from layers that a host may replace."""
