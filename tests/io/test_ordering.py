import random
import uuid
from pathlib import Path

import pytest
from support import refused

from itkcnnreg.io.ordering import find_gaps, listed_gaps, order_files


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
        "s4_90817263 s14_10293847 s24_55512345 s29_30011122",
        "1000003_s1 1000001_s2 1000002_s3",
        "98765_4 102345_14 7654_24 55001_29",
        "881-20394-77_s4 5512093_s14 12-9930012_s24 7001-55-1-20931_s29",
        "3fa85f64_s4 0b1c9e77_s14 deadbeef_s24 12345678_s29 9a8b7c6d_s34",
        "s4_X7k29Qp1 s14_9ZZa01mT s24_b3Kd8w2Y s29_Qq55rTu0",
        "slide1_s1_90817263 slide1_s2_10293847 slide2_s1_55512345",
        "slide1_20240105093015 slide1_20240105093120 slide2_20240105094000",
        "100001_cd31 100002_ki67 100003_cd3",
        "2024-01-28 2024-01-30 2024-02-02",
        "section1a section2b section10c",
        "b0000001 b0000002 b0000010",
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
        "s1_dapi_90817263 s1_gfp_10293847 s2_dapi_55512345 s2_gfp_30011122",
        "s1_dapi_3fa85f64 s1_gfp_0b1c9e77 s2_dapi_9a8b7c6d s2_gfp_77c0ffee",
        "3fa85f64 0b1c9e77 9a8b7c6d",
        "a4_b9_90817263 a14_b2_10293847 a29_b7_55512345",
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
        ("s4 s14 s24 s29 s34", [0, 2, 4, 5, 6], [9, 19]),
        ("s1 s4 s6", [0, 3, 5], [2, 3, 5]),
        ("s1 s2 s3 s12", [0, 1, 2, 11], list(range(4, 12))),
        ("s1 s9", [0, 1], []),
        ("z0.5 z1.0 z2.0 z2.5", [0, 1, 3, 4], [1.5]),
        ("z100000 z150000 z250000", [0, 1, 3], [200000]),
    ],
)
def test_gaps(names, planes, missing):
    assert find_gaps(paths(names))[:2] == (planes, missing)


@pytest.mark.parametrize(
    "names",
    [
        "s1 s2 s3 s5000",
        "s20240101 s20240102 s20240105",
        "2024-03-05 2024-03-07 2024-03-12",
        "05.03.2024 07.03.2024 12.03.2024",
        "2024-03-05_10-15-02 2024-03-05_10-15-31 2024-03-05_10-15-37",
        "id5012345 id5012346 id5012349",
        "s2 s1 s3 s5",
        "s1 s1 s3",
    ],
)
def test_equal_distances_are_said_to_be_assumed(names):
    planes, missing, (said,) = find_gaps(paths(names))
    assert (planes, missing) == (list(range(len(paths(names)))), [])
    assert "equal distances were assumed" in said


def test_an_unusual_step_and_a_list_with_gaps_are_explained():
    assert "steps of 1, though the files usually lie 10" in find_gaps(paths("0 10 20 31"))[2][0]
    assert find_gaps(paths("s5 s10 s15 s25")).assumptions == []
    first, second, fourth = paths("s1 s2 s4")
    planes, _, (said,) = listed_gaps([first, second, fourth])
    assert (planes, "a plane for each line" in said) == ([0, 1, 2], True)
    assert listed_gaps([None, first, second, None, fourth]) == ([0, 1, 3], [], [])


@pytest.mark.parametrize("form", ["{id}_s{n}", "s{n:03}_{id}", "{id}-{n}", "{n}_{id}_20x"])
@pytest.mark.parametrize("kind", ["number", "hex", "uuid", "groups"])
def test_scanner_ids_are_passed_over(form, kind):
    for rng in map(random.Random, range(50)):
        ids = {
            "number": lambda r: r.randrange(10 ** r.randrange(7, 12)),
            "hex": lambda r: f"{r.getrandbits(32):08x}",
            "uuid": lambda r: uuid.UUID(int=r.getrandbits(128)),
            "groups": lambda r: "-".join(map(str, r.sample(range(10**6), r.randrange(1, 4)))),
        }
        files = paths(" ".join(form.format(id=ids[kind](rng), n=n) for n in (4, 14, 24, 29, 49)))
        assert order_files(files[::-1]) == files
        assert find_gaps(files).planes == [0, 2, 4, 5, 9]


@pytest.mark.parametrize("seed", range(20))
def test_removed_sections_are_found(seed):
    rng = random.Random(seed)
    numbers = range(rng.randrange(50), 900, rng.choice([1, 5, 20]))[:25]
    lost = sorted(rng.sample(numbers[1:-1], 3))
    files = [Path(f"m7_{rng.randrange(60)}_{n}.tif") for n in numbers if n not in lost]
    assert order_files(rng.sample(files, len(files))) == files
    assert find_gaps(files)[:2] == ([i for i, n in enumerate(numbers) if n not in lost], lost)
