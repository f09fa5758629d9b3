from types import SimpleNamespace

import numpy as np

from funnelrank.baselines.keys import KeyStatistics
from funnelrank.features.batch import Bags


def test_a_keys_statistics_match_a_case_worked_by_hand():
    rows = SimpleNamespace(rows=4, own=np.array([[1.0], [1.0], [0.0], [np.nan]]), weight=np.array([1, 1, 2, 9.0]))
    statistics = KeyStatistics(Bags(np.array([7, 7, 3, 7]), np.ones(4, bool)), rows)
    # The counted weights are 0.75, 0.75 and 1.5 once their mean is one, and the mean label is a half.
    seven, three = 1.5 * 0.5 / (1.5 + 20), 1.5 * -0.5 / (1.5 + 20)
    share, lean = statistics(Bags(np.array([7, 3, 5, 9, 7, 0]), np.array([1, 1, 1, 1, 0, 2])))
    np.testing.assert_allclose(share, [0.75, 0.25, 0, 0, np.nan, 0.375])
    np.testing.assert_allclose(lean, [seven, three, 0, 0, np.nan, seven / 2], rtol=1e-6)
