"""The modules that models are composed of. `ctr_models.inputs` defines the dimension letters in their docstrings.

No layer keeps statistics across rows, and all accept an empty batch. The names and order of parameters and submodules
are stored in bundles, and must not change.
"""
