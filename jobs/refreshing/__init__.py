"""The daily refresh: validate new days, extend the feature table, train a challenger and gate its promotion."""
