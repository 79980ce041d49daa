"""Building blocks of the HTML and text reports."""
