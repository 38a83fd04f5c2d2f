"""Each route has `offers(card, problem)`: the plans that it can run, with their likely times."""
