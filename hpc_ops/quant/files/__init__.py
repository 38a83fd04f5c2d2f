"""Quantized models on disk: our own files, and GPTQ and AWQ checkpoints."""
