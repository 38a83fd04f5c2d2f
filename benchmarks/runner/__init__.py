"""Finds, checks, times and reports the cases that the families declare."""
