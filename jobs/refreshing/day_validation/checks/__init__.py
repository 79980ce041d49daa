"""Pure functions that compare one day's statistics with a baseline, and return a `CheckFailure` or None."""
