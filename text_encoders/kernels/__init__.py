"""Matrix products on weights that stay as they are stored."""
