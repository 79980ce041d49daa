"""Random network inputs and gradient checks, for testing layers and models without a feature table."""

import torch

from ctr_models.inputs import Context, Embedded, Layout, Text
from ctr_models.models import load_model_class

INPUT_SCHEMA = Layout(
    fields=(*"abcde", "title", "query"),
    numbers=3,
    texts=("title", "query"),
    contexts=("page", "clicked"),
    item_fields=3,
    item_field_indices=(1, 2, 4),
    context_numbers=2,
)


def make_embedded_batch(
    requirements, schema=INPUT_SCHEMA, row_count=9, max_length=6, distinct_count=5, std=0.3, device="cpu"
):
    """Return a seeded batch with only the inputs in `requirements`, and `distinct_count` items and texts.

    Row 0 has empty contexts, and text 0 has no words.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return (std * torch.randn(shape, generator=generator)).to(device).requires_grad_()

    def sample_integers(high, count):
        return torch.randint(high, (count,), generator=generator).to(device)

    def sample_lengths(count):
        return sample_integers(max_length + 1, count) * (torch.arange(count, device=device) > 0)

    def make_context():
        lengths = sample_lengths(row_count)
        row_indices = torch.repeat_interleave(lengths)
        item_indices = sample_integers(distinct_count, len(row_indices))
        numbers = sample_normal(len(row_indices), schema.context_numbers, requirements.size)
        return Context(row_indices, item_indices, lengths, numbers)

    def make_text():
        lengths = sample_lengths(distinct_count if row_count else 0)
        mask = torch.arange(max_length, device=device) < lengths[:, None]
        words = sample_normal(len(lengths), max_length, requirements.word_size) * mask[:, :, None]
        return Text(words.detach().requires_grad_(), lengths, sample_integers(distinct_count, row_count))

    item_count = distinct_count if row_count and requirements.contexts else 0
    return Embedded(
        fields=sample_normal(row_count, len(schema.fields), requirements.size),
        linear=sample_normal(row_count, len(schema.fields) * requirements.linear),
        numbers=sample_normal(row_count, schema.numbers * requirements.numbers),
        items=sample_normal(item_count, schema.item_fields, requirements.size),
        contexts={name: make_context() for name in schema.contexts if requirements.contexts},
        texts={name: make_text() for name in schema.texts if requirements.word_size},
    )


def build_network(name, schema=INPUT_SCHEMA, **hyperparameters):
    """Return the seeded network of model `name`, and its input requirements."""
    network_class = load_model_class(name)
    config = network_class.Config.from_dict(hyperparameters, "model")
    torch.manual_seed(0)
    return network_class(config, schema), network_class.needs(config)


def assert_values_and_gradients_close(actual_function, reference_function, *inputs):
    """Compare the outputs and the gradients of all `inputs`, with a tolerance relative to each largest element."""
    results = []
    for function in (actual_function, reference_function):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, leaves, grad_output)])
    for actual, expected in zip(*results, strict=True):
        max_magnitude = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6 + 1e-4 * max_magnitude)
