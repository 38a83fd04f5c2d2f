"""The ways to compute a quantized product. Each offers plans for the problems that it takes."""
