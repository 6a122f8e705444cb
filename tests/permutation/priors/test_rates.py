import numpy as np
import pytest
from scipy.special import softmax

import pm_shuffle as pms
from tests.permutation.reference import all_pairings


@pytest.mark.parametrize("rate", [0.3, [0.2, 0.5], [0.1, 0.6, 0.3, 0.2, 0.4, 0.5]])
def test_each_rows_chance_of_being_displaced(rate):
    blocks, every = np.array([0, 1, 0, 1, 0, 0]), all_pairings(6)
    prior = pms.HammingPermutation.dist(blocks=blocks, mismatch_rate=rate, safe=[4])
    structure, gamma = prior.owner.op.structure, prior.owner.inputs[-1].data
    moved = every[(blocks[every] == blocks).all(axis=1) & (every[:, 4] == 4)] != np.arange(6)
    expected = softmax(-moved.astype(float) @ gamma[structure.scores.level]) @ moved
    np.testing.assert_allclose(structure.rates(gamma), expected, atol=1e-10)
