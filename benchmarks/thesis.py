"""The experiments of the serial-section thesis: train regressors, changing one thing at a time.

Each is tested on a specimen that it has not seen, by undoing random transforms of its sections and
by aligning it again. The networks work alone: no search over angles and no refinement.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import numpy as np
import SimpleITK as sitk
import torch
from cases import load_volume
from tables import write_results

import itkcnnreg
from itkcnnreg.benchmarking.stacks import SIDE
from itkcnnreg.core.geometry import gap
from itkcnnreg.core.models import to_matrix
from itkcnnreg.core.similarity import mse, ncc
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.options import Schedule
from itkcnnreg.scoring import Similarity
from itkcnnreg.synthetic.sectioning import mount

NETWORKS = ["vgg16", "vgg19", "resnet50", "fcn"]
BASE = {"input": "edges", "loss": "ncc", "window": 2}
PENALTY = 1e-5
CHANGES = {
    "mse loss": {"loss": "mse"},
    "supervised loss": {"loss": "supervised"},
    "L1": {"l1": PENALTY},
    "L2": {"l2": PENALTY},
    "L1 and L2": {"l1": PENALTY, "l2": PENALTY},
    "same section": {"window": 0},
}


def variants(networks: list[str], varied: list[str]) -> Iterator[tuple[str, str, dict]]:
    for network in networks:
        for kind in ("image", "edges", "edges-otsu"):
            yield network, kind, BASE | {"input": kind}
        if network in varied:
            yield from ((network, f"edges, {name}", BASE | each) for name, each in CHANGES.items())


def recover(volume: np.ndarray, model: itkcnnreg.Model) -> dict:
    """Undo uniform turns of up to 30° and shifts of up to 50 px."""
    rng, centre, rows = np.random.default_rng(0), np.full(2, (SIDE - 1) / 2), []
    for plane in volume * 255:
        moving = sitk.GetImageFromArray(plane)
        true = sitk.Euler2DTransform(
            centre, np.radians(rng.uniform(-30, 30)), rng.uniform(-50, 50, 2)
        )
        fixed = sitk.Resample(moving, true)
        result = itkcnnreg.register(fixed, moving, model=model, search=False, refine=False)
        pair = [
            torch.from_numpy(sitk.GetArrayFromImage(i))[None] for i in (fixed, result.resample())
        ]
        error = gap(to_matrix(result.transform), to_matrix(true), centre, SIDE / 5)
        rows.append((float(mse(*pair)), float(ncc(*pair)), error))
    squares, correlations, errors = np.transpose(rows)
    figures = _figures(
        "recover", Similarity.of(squares), Similarity.of(correlations, higher_is_better=True)
    )
    return figures | {"recover px": float(np.median(errors))}


def realign(volume: np.ndarray, model: itkcnnreg.Model) -> dict:
    """Align an aligned stack from the middle outward, which can only harm its true shape."""
    slides = mount(volume, angle=0, shift=0)
    stack = itkcnnreg.align_stack(
        slides.images, model=model, strategy="middle-out", search=False, refine=False
    )
    frame = sitk.Image(SIDE, SIDE, sitk.sitkFloat32)
    planes = [
        sitk.Resample(sitk.GetImageFromArray(image.astype(np.float32)), frame, transform)
        for image, transform in zip(slides.images, stack.transforms, strict=True)
    ]
    found = itkcnnreg.score(planes)
    shape = slides.errors(stack.transforms).shape
    return _figures("realign", found.mse, found.ncc) | {"realign px": shape}


def _figures(test: str, squares: Similarity, correlations: Similarity) -> dict:
    return {
        f"{test} MSE": squares.mean,
        f"{test} MSE, no outliers": squares.mean_without_outliers,
        f"{test} NCC": correlations.mean,
        f"{test} NCC, no outliers": correlations.mean_without_outliers,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="aligned stacks to train on")
    parser.add_argument("--test", type=Path, help="an unseen aligned volume; else generated")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=800, help="of training for each model")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument(
        "--varied",
        nargs="*",
        choices=NETWORKS,
        default=["vgg16", "fcn"],
        help="the networks whose loss, penalty and targets are varied too",
    )
    parser.add_argument("--sections", type=int, default=64, help="at most this many for testing")
    parser.add_argument("--schedule", choices=get_args(Schedule), default="three-step")
    options = parser.parse_args()

    volume = load_volume(options.test, options.sections)
    rows = []

    def test(network: str, variant: str, model: itkcnnreg.Model) -> None:
        row = {"network": network, "variant": variant}
        rows.append(row | recover(volume, model) | realign(volume, model))
        print(json.dumps(rows[-1]), flush=True)
        write_results(options.output, vars(options) | {"sections": len(volume)}, rows)

    test("none", "centring only", itkcnnreg.Model.untrained("fcn", Inputs()))  # predicts no motion
    for network in options.networks:
        test(network, "shipped", itkcnnreg.load_model(network))
    for network, variant, settings in variants(options.networks, options.varied):
        name = "-".join(
            [network, *variant.replace(",", "").split(), options.schedule, str(options.steps)]
        )
        path = options.output / "models" / f"{name}.safetensors"
        if not path.exists():  # an interrupted run goes on where it stopped
            itkcnnreg.train_rigid(
                options.data,
                path,
                network=network,
                from_scratch=True,
                steps=options.steps,
                generated=0,
                schedule=options.schedule,
                overwrite=True,
                **settings,
            )
        test(network, variant, itkcnnreg.load_model(path))


if __name__ == "__main__":
    main()
