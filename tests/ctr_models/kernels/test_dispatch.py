import os
import runpy
from unittest.mock import patch

import pytest
import torch

from ctr_models.kernels import dispatch


@pytest.mark.parametrize(("value", "expected"), [("", True), ("1", True), ("0", False)])
def test_environment_variable_switches_the_cpu_kernels(value, expected):
    with patch.dict(os.environ, CLICKMILL_CPU_KERNELS=value):
        fresh_module = runpy.run_path(dispatch.__file__)
    assert fresh_module["should_use_cpu_kernels"](torch.zeros(1)) == expected
