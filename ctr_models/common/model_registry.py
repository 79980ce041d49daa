"""Import paths of the code that trains and loads each kind of model.

They are resolved on first use, so that scoring imports neither the trainer nor an unused library such as LightGBM.
Bundles store only the model name. Every name that is not in the `CLASSIC_` tables is a `Network`.
"""

# Subclasses of `ctr_models.training.backend.ModelBackend`.
NETWORK_BACKEND = "ctr_models.training.network_backend:NetworkBackend"
CLASSIC_BACKENDS = {
    "lr-owlqn": "ctr_models.classic.linear:BatchLRBackend",
    "gbdt": "ctr_models.classic.gbdt:GBDTBackend",
    "gbdt-fm": "ctr_models.classic.gbdt_fm:GBDTFMBackend",
    "blend": "ctr_models.classic.blend:BlendBackend",
}

# Callables that take a bundle's directory and `single_threaded`, and return a `ctr_models.bundle.Predictor`.
NETWORK_PREDICTOR = "ctr_models.inference.network:NetworkPredictor"
CLASSIC_PREDICTORS = {
    "lr-owlqn": "ctr_models.inference.linear:LinearPredictor",
    "gbdt": "ctr_models.inference.gbdt:GBDTPredictor",
    "gbdt-fm": "ctr_models.inference.gbdt:GBDTFMPredictor",
    "blend": "ctr_models.inference.blend:BlendPredictor.load",
}
