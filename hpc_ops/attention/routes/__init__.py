"""One module for each family of kernels, with `forward_plans`, `backward_plans` or both."""
