"""The encoders: trees of immutable layers, which a backend runs."""
