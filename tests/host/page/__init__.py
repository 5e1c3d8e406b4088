"""A package, so that its tests can share one page, and close it before other tests start."""
