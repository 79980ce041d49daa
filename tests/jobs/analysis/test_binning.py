import numpy as np

from jobs.analysis.binning import QuantileBins


def test_bins_are_named_by_their_value_ranges():
    values = np.array([-np.inf, 1, 1, 1, 1, 1e9 + 1, 1e9 + 2, 1e9 + 3, np.nan])
    bins = QuantileBins(values, [0.5])
    assert bins.names == ["-inf to 1", "1000000001 to 1000000003"]
    assert bins.assign_bins(values).tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 2]
    assert QuantileBins(np.array([2.5, 0, 0]), [0.5]).names == ["0", "2.5"]
    assert QuantileBins(np.array([np.nan]), [0.5]).names == []
