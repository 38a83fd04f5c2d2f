"""Benchmarks of hpc_ops against its peers. Each module here is a family of cases."""
