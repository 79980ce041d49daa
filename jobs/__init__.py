"""One module for each `clickmill` command, and the packages that implement them."""
