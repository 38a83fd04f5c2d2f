"""How the routes' models combine times that pass at once."""


def overlapped(sharpness: float, *times: float) -> float:
    """The longest, and more where they are close: their sum at a sharpness of 1."""
    total = 0.0
    for time in times:
        total += time**sharpness
    return float(total ** (1 / sharpness))
