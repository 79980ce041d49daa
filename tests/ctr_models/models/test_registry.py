import subprocess
import sys

import pytest

from ctr_models.models import load_model_class
from ctr_models.models.fm import FM
from schemas.errors import UserError


@pytest.mark.parametrize("name", ["fm", "ctr_models.models.fm:FM", "ctr_models.models.fm.FM"])
def test_model_is_loaded_by_name_or_import_path(name):
    assert load_model_class(name) is FM


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dcin-atention", "Did you mean 'dcin-attention'"),
        ("", "unknown model ''"),
        ("models/mine.py", "package.module:Class"),
        ("no_such_package.models:Mine", "cannot import 'no_such_package.models'.*PYTHONPATH"),
        ("ctr_models.models.deepfm:DeepFN", "Did you mean 'DeepFM'"),
        ("json:JSONDecoder", "no subclass of ctr_models.network.Network named 'JSONDecoder'"),
    ],
)
def test_invalid_name_error_suggests_a_fix(name, message):
    with pytest.raises(UserError, match=message):
        load_model_class(name)


def test_registry_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, ctr_models.models; assert 'torch' not in sys.modules"], check=True
    )
