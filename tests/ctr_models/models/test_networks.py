"""Properties of every network, on random embeddings."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch

from ctr_models.inputs import Context, Layout
from ctr_models.models import MODELS, load_model_class
from schemas.errors import UserError
from tests.ctr_models.random_inputs import INPUT_SCHEMA, build_network, make_embedded_batch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]

# A non-default value for each setting that cannot simply be negated or doubled.
NON_DEFAULT_VALUES = {
    "dropout": 0.3,
    "hidden": [16, 8],
    "second_hidden": [16],
    "tower": [8],
    "maps": [2, 3],
    "l1": 0.7,
    "l2": 0.7,
    "product": "outer",
    "first_gate": "b",
    "second_gate": ["a", "c"],
    "without": ["cnn"],
    "reconstruction": 1.0,
    "word_vectors": "words.txt",
}


def compute_fingerprint(name, **settings):
    """Return everything that a setting can affect: the needs, the number of pretraining stages, and the losses."""
    network, needs = build_network(name, **settings)
    return needs, len(network.pretraining()), network.loss(make_embedded_batch(needs), torch.ones(9)).tolist()


def select_row(inputs, row):
    def select_entries(context):
        mask = context.row == row
        return Context(context.row[mask] * 0, context.item[mask], context.lengths[[row]], context.numbers[mask])

    return replace(
        inputs,
        **{name: getattr(inputs, name)[[row]] for name in ("fields", "linear", "numbers")},
        contexts={name: select_entries(context) for name, context in inputs.contexts.items()},
        texts={name: replace(text, of_row=text.of_row[[row]]) for name, text in inputs.texts.items()},
    )


@pytest.mark.parametrize("name", MODELS)
def test_logit_is_independent_of_other_rows(name):
    network, needs = build_network(name)
    inputs = make_embedded_batch(needs)
    single_row_logits = torch.cat([network(select_row(inputs, row)) for row in range(9)])
    assert single_row_logits.isfinite().all()
    assert len(single_row_logits.unique()) == 9
    torch.testing.assert_close(network(inputs), single_row_logits)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("row_count", [0, 1])
@pytest.mark.parametrize("layout", [INPUT_SCHEMA, Layout(fields=("a",))], ids=["all inputs", "one field"])
def test_empty_and_single_row_batches_have_finite_gradients(name, row_count, layout):
    network, needs = build_network(name, layout)
    for objective in [*network.pretraining(), network.loss]:
        losses = objective(make_embedded_batch(needs, layout, row_count), torch.ones(row_count))
        assert losses.shape == (row_count,)
        losses.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.grad is not None)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("device", DEVICES)
def test_bf16_autocast_gives_close_fp32_logits(name, device):
    network, needs = build_network(name)
    expected = network(make_embedded_batch(needs))
    inputs = make_embedded_batch(needs, device=device)
    with torch.autocast(device, torch.bfloat16):
        logits = network.to(device)(inputs)
        losses = [objective(inputs, torch.ones_like(logits)) for objective in [*network.pretraining(), network.loss]]
    torch.testing.assert_close(logits.cpu(), expected, atol=0.03, rtol=0.03)
    assert (logits != logits.bfloat16()).any()
    sum(losses).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_each_setting_changes_the_result(name):
    baseline = compute_fingerprint(name)
    assert compute_fingerprint(name) == baseline
    for key, field in load_model_class(name).Config.model_fields.items():
        if key in NON_DEFAULT_VALUES:
            value = NON_DEFAULT_VALUES[key]
        else:
            value = not field.default if isinstance(field.default, bool) else 2 * field.default
        assert compute_fingerprint(name, **{key: value}) != baseline, key


def test_each_tafm_ablation_disables_exactly_its_components():
    # Substrings of each component's parameter names.
    markers = {
        "autoencoder": ("autoencoder", "decoded"),
        "attention": ("attention",),
        "lstm": (".lstm.",),
        "bilstm": ("onward",),
        "cnn": ("convolution",),
    }
    groups = (["autoencoder", "attention"], ["lstm", "bilstm", "cnn"])
    ablations = [subset for group in groups for size in (1, 2, 3) for subset in combinations(group, size)]
    assert len(ablations) == 10
    for without in ablations:
        network, needs = build_network("tafm", without=without)
        network(make_embedded_batch(needs)).sum().backward()
        trained_names = " ".join(key for key, parameter in network.named_parameters() if parameter.grad.any())
        for component, substrings in markers.items():
            assert any(substring in trained_names for substring in substrings) == (component not in without), component


@pytest.mark.parametrize("name", ["fdnn", "dbnlr"])
def test_pretraining_updates_one_rbm_at_a_time(name):
    network, needs = build_network(name, hidden=[6, 5, 4])
    for objective, rbm in zip(network.pretraining(), [network.first, *network.rest], strict=True):
        network.zero_grad()
        objective(make_embedded_batch(needs), torch.ones(9)).sum().backward()
        trained_parameters = {parameter for parameter in network.parameters() if parameter.grad is not None}
        assert trained_parameters == set(rbm.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("deepfm", {"hiden": [8]}, "Did you mean 'hidden'"),
        ("deepfm", {"hidden": []}, "hidden"),
        ("dfin", {"dropout": 1}, "dropout"),
        ("finalmlp", {"heads": 7}, "must divide"),
        ("finalmlp", {"first_gate": "z"}, "model.first_gate: the model has no feature 'z'"),
        ("tafm", {"without": ["rnn"]}, "without"),
    ],
)
def test_error_names_the_invalid_setting(name, settings, message):
    with pytest.raises(UserError, match=message):
        build_network(name, **settings)
