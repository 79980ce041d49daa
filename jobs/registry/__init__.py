"""The MLflow model registry: which bundles were promoted, and which one is the champion."""
