"""Results kept on disk, so that no prompt is encoded twice."""
