import random
from pathlib import Path

import pytest
from support import refused

from itkcnnreg.io.ordering import find_gaps, order_files


def paths(names):
    return [Path(f"{name}.png") for name in names.split()]


@pytest.mark.parametrize(
    "names",
    [
        "s1 s2 s9 s10 s12",
        "a B c",
        "rat7_a rat7_b rat7_c",
        "run9_2021.03.05_10 run3_2021.03.04_20 run40_2021.03.04_30 run5_2021.03.09_40",
        "1_he 2_cd31 3_ki67 4_cd3",
        "slide1_s1 slide1_s2 slide2_s1 slide10_s1",
        "z-2 z-1 z0 z1",
        "s-1 s-2 s-10",
        "he_1 he_2 he_3 he_4 cd31_5",
        "bregma_-2.0 bregma_-1.2 bregma_-0.4 bregma_+0.6 bregma_+1.4",
        "AP-300 AP-100 AP+0 AP+200",
        "z0.25 z0.50 z1.00",
        "s2/image s10/image",
    ],
)
def test_order(names):
    for seed in range(5):
        shuffled = random.Random(seed).sample(paths(names), len(paths(names)))
        assert order_files(shuffled) == paths(names)


@pytest.mark.parametrize(
    "names",
    [
        "a1_b3 a2_b2 a3_b1",
        "s1 s01 s2",
        "s1_dapi s1_gfp s2_dapi s2_gfp",
        "s1_c1 s1_c2 s2_c1 s2_c2",
        "s1_slide1 s2_slide1 s1_slide2",
        "s1 s2 s2(1) s3",
        "s1.1 s1.2 s1.10",
        "s1 s2 overview",
        "s1 s2 s3 s4 overview_10x",
    ],
)
def test_ambiguous_names(names):
    with refused("ambiguous|no section number"):
        order_files(paths(names))


@pytest.mark.parametrize(
    ("names", "planes", "missing"),
    [
        ("s20 s40 s60 s100", [0, 1, 2, 4], [80]),
        ("s5 s3 s2 s1", [0, 2, 3, 4], [4]),
        ("s1 s4 s9 s11", [0, 1, 2, 3], []),
        ("s1 s2 s3 s12", [0, 1, 2, 3], list(range(4, 12))),
        ("s1 s2 s3 s20240101", [0, 1, 2, 3], []),
        ("s2 s1 s3 s5", [0, 1, 2, 3], []),
        ("s1 s1 s3", [0, 1, 2], []),
        ("s1 s9", [0, 1], []),
        ("s10 s20 s30 s41 s50 s70 s80", list(range(7)), [60]),
        ("z0.5 z1.0 z2.0 z2.5", [0, 1, 3, 4], [1.5]),
    ],
)
def test_gaps(names, planes, missing):
    assert find_gaps(paths(names)) == (planes, missing)


@pytest.mark.parametrize("seed", range(20))
def test_removed_sections_are_found(seed):
    rng = random.Random(seed)
    numbers = range(rng.randrange(50), 900, rng.choice([1, 5, 20]))[:25]
    lost = sorted(rng.sample(numbers[1:-1], 3))
    files = [Path(f"m7_{rng.randrange(60)}_{n}.tif") for n in numbers if n not in lost]
    assert order_files(rng.sample(files, len(files))) == files
    assert find_gaps(files) == ([i for i, n in enumerate(numbers) if n not in lost], lost)
