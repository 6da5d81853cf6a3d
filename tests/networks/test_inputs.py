import pytest
import torch

from itkcnnreg.networks.inputs import Inputs

VALID = torch.ones(1, 1, 64, 64)


def square():
    image = torch.zeros(1, 1, 64, 64)
    image[..., 16:48, 16:48] = 1
    return image


@pytest.mark.parametrize("kind", ["image", "edges", "edges-otsu"])
def test_polarity_and_brightness_do_not_matter(kind):
    torch.testing.assert_close(Inputs(kind)(square(), VALID), Inputs(kind)(-4e4 * square(), VALID))


def test_edges_span_the_full_range_and_widen_with_the_blur():
    narrow, wide = (Inputs("edges", blur)(square(), VALID)[0, 0] for blur in (1, 3))
    assert narrow.max() == wide.max() == 1
    assert narrow[32, 32] < 1e-5 < 0.9 < narrow[32, 16]
    assert (wide > 0.5).sum() > 2 * (narrow > 0.5).sum()


def test_otsu_drops_faint_edges():
    image = square()
    image[..., 28:36, 28:36] = 1.1
    edges, kept = (Inputs(kind)(image, VALID)[0, 0] for kind in ("edges", "edges-otsu"))
    assert edges[32, 28] > 0 == kept[32, 28]
    assert kept[32, 16] == edges[32, 16]


def test_the_top_hat_keeps_only_what_is_narrow():
    image = square()
    image[..., 4:7, 4:7] = 1
    kept = Inputs(top_hat=9)(image, VALID)[0, 0]
    assert kept[5, 5] == 1
    assert kept[16:48, 16:48].abs().max() == 0
