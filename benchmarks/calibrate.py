"""Fit the verifier's probabilities to generated pairs, and print them for stages/verifier.py."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit
from verifier_cases import examples, load, varied

from itkcnnreg import configure
from itkcnnreg.stages.evidence import Measures
from itkcnnreg.stages.verifier import CAUSES

_RIDGE = 0.3  # on the weights of standardised measures


def fit(rows: list[tuple[Measures, bool]]) -> dict[str, tuple[float, dict[str, float]]]:
    """The likeliest weights for the causes and measures that `CAUSES` names."""
    right, tables = np.array([truth for _, truth in rows]), []
    for _, weights in CAUSES.values():
        values = np.array([[row.get(name, 0) for name in weights] for row, _ in rows])
        taken = np.array([next(iter(weights)) in row for row, _ in rows])
        tables.append((values, values[taken].mean(0), values[taken].std(0), taken))
    ends = np.cumsum([len(weights) + 1 for _, weights in CAUSES.values()])

    def loss(flat: np.ndarray) -> float:
        logs, penalty = np.full(len(rows), -1e-6), 0.0
        for each, (values, mean, spread, taken) in zip(np.split(flat, ends), tables, strict=False):
            logs += taken * log_expit(each[0] + (values - mean) / spread @ each[1:])
            penalty += _RIDGE * each[1:] @ each[1:]
        return penalty - np.where(right, logs, np.log(-np.expm1(logs))).sum()

    # Each cause starts from its first measure alone, in the sense that its name has.
    start = [[2, np.sign(next(iter(w.values()))), *[0] * (len(w) - 1)] for _, w in CAUSES.values()]
    found, fitted = np.split(minimize(loss, np.concatenate(start)).x, ends), {}
    for cause, each, (_, mean, spread, _) in zip(CAUSES, found, tables, strict=False):
        bias, *weights = (
            np.r_[each[0] - mean / spread @ each[1:], each[1:] / spread].round(2).tolist()
        )
        fitted[cause] = bias, dict(zip(CAUSES[cause][1], weights, strict=True))
    return fitted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the training images, as for `train`")
    parser.add_argument("--pairs", type=int, nargs=2, default=[1400, 300], help="in 2D and 3D")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    configure(device="cpu", threads=1)
    drawn = examples(partial(varied, load(options.data)), options.pairs, options.seed)
    rows = [
        ({name: v for name, v in measures.items() if case.sided or name != "sure_mirror"}, right)
        for measures, right, case in drawn
    ]
    for cause, model in fit(rows).items():
        print(f"    {cause!r}: {model},".replace("'", '"'))
