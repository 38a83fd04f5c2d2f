"""One module for each way to compute a product. Each has `offers(card, problem)`."""
