"""Measurements over many random shapes, reported as means."""
