import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from ctr_models.bundle import load_bundle
from ctr_models.inference.random_state import PrivateGeneratorMode
from ctr_models.layers.mlp import Logit
from ctr_models.network import Network
from tests.release.archive import unpack_release
from tests.runs import train_job
from tests.tables import make_rows, make_table


class StatefulNetwork(Network):
    """Keeps its input in an attribute, which a concurrent call would overwrite."""

    def __init__(self, config, layout):
        super().__init__(config, layout)
        self.logit = Logit(len(layout.fields) * config.size)

    def forward(self, inputs):
        self.fields = inputs.fields
        time.sleep(0.005)
        return self.logit(self.fields)


def test_every_model_is_safe_across_threads_and_forks_and_changes_no_setting(tmp_path):
    release, rows_file, items_file = unpack_release(tmp_path), tmp_path / "rows.parquet", tmp_path / "items.parquet"
    pq.write_table(release.read_expected("features")[-20:], rows_file)
    pq.write_table(release.read_expected("items"), items_file)
    arguments = [rows_file, items_file, *release.get_bundles().values()]
    command = [sys.executable, "-m", "tests.ctr_models.inference.concurrency_program", *arguments]
    assert json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3])) == {
        "kernels compiled after loading": [],
        "started threads": 0,
        "observed by other threads": [[3, True]],
        "child's exit code": 0,
        "changed settings": [],
    }


def test_custom_network_is_called_by_one_thread_at_a_time(tmp_path):
    model = {"name": f"{__name__}:StatefulNetwork", "size": 2}
    scorer = load_bundle(train_job(make_table(tmp_path / "table", 300), tmp_path / "bundle", model=model).output)
    requests = [make_rows(5, seed=seed)[0] for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(scorer.score, requests)), list(map(scorer.score, requests)))


def test_private_generator_gives_the_default_generators_values_without_advancing_it():
    def draw_values():
        return torch.cat([torch.nn.Linear(2, 1).weight[0], torch.randn(2), torch.rand_like(torch.ones(2))])

    with PrivateGeneratorMode():
        private_values = draw_values()
    assert private_values.equal(draw_values())
