"""Matrices in compressed rows or columns, or as coordinates."""
