"""The spec's data model and validation, the built-in specs, and the feature table manifest."""
