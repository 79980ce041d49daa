"""Feature screening: univariate statistics and leak detection, before any model is trained."""
