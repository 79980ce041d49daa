from pathlib import Path

import kubernetes_validate
import pytest
import yaml

FILES = sorted((Path(__file__).parents[2] / "infra/kubernetes").glob("*.yaml"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_manifests_are_valid_and_a_misspelled_key_is_not(file):
    for resource in yaml.safe_load_all(file.read_text()):
        kubernetes_validate.validate(resource, "1.32", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(resource | {"spek": {}}, "1.32", strict=True)
