"""Models, their training and their bundles. Importing the package itself does not import torch."""
