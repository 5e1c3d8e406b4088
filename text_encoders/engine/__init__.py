"""Runs one model: look up, place, run, store. It knows nothing of targets or templates."""
