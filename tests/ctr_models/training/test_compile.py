import pytest
import torch
from torch._dynamo.utils import counters

from ctr_models.bundle import read_bundle_info
from tests.ctr_models.random_inputs import build_network, make_embedded_batch
from tests.runs import train_job
from tests.tables import make_table


@pytest.mark.parametrize("name", ["deepfm", "dcnv2", "dcin-attention", "fdnn"])
def test_network_compiles_to_one_graph_for_all_batch_sizes(name):
    network, needs = build_network(name)
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    loss = torch.compile(network.loss, backend=record_graph, dynamic=True, fullgraph=True)
    for row_count, distinct_count in ((41, 13), (43, 19)):
        arguments = (
            make_embedded_batch(needs, row_count=row_count, distinct_count=distinct_count),
            torch.ones(row_count),
        )
        torch.testing.assert_close(loss(*arguments), network.loss(*arguments))
    assert len(graphs) == 1


def test_compiled_and_eager_validation_logloss_match(tmp_path):
    table = make_table(tmp_path, signals=["ad", "price"])
    counters.clear()
    jobs = [
        train_job(table, tmp_path / str(enabled), train={"compile": enabled, "epochs": 2}) for enabled in (False, True)
    ]
    eager, compiled = ([result.valid_logloss for result in read_bundle_info(job.output).curve] for job in jobs)
    assert compiled == pytest.approx(eager, abs=1e-3)
    assert counters["stats"]["unique_graphs"]
