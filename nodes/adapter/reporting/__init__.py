"""The status of an encode, for our nodes, the page and the log."""
