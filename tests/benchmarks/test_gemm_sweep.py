import torch

from benchmarks.sweeps import gemm


def test_half_of_the_shapes_are_aligned_and_all_are_in_range():
    shapes = list(gemm.shapes(0, 200))
    assert shapes == list(gemm.shapes(0, 200)) != list(gemm.shapes(1, 200))
    assert all(side % 8 == 0 for shape in shapes[::2] for side in shape)
    sides = [side for shape in shapes for side in shape]
    assert min(sides) == 1 and 8192 < max(sides) <= 16384


def test_the_summary_keeps_the_halves_apart():
    measured = gemm.run((3, 5, 7), torch.float32, "cpu")
    results = [
        measured._replace(ratio=0.5),
        measured._replace(ratio=8),
        measured._replace(shape=(8, 8, 8), ratio=1),
    ]
    assert gemm.summary(results).splitlines()[2:] == [
        "| Multiples of 8 | 1 | 1.00x | 0 | 1.00x at 8 x 8 x 8 | 1 |",
        "| Others | 2 | 2.00x | 1 | 0.50x at 3 x 5 x 7 | 2 |",
    ]
