import math
from typing import Literal

from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.factorization import compute_inner_products
from ctr_models.layers.mlp import Deep, DeepConfig
from ctr_models.network import Network


class PNNConfig(DeepConfig):
    product: Literal["inner", "outer"] = "inner"
    """Inner products of all pairs, or the outer product of the fields' sum with itself."""


class PNN(Network):
    """Product-based neural network: an MLP on the embeddings and their products.

    logit = MLP([e_1; ...; e_F; p]),  p = (<e_i, e_j>)_{i<j}  or  (sum_i e_i)(sum_i e_i)^T
    """

    Config = PNNConfig

    def __init__(self, config: PNNConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        self.uses_inner_products = config.product == "inner"
        product_count = math.comb(len(layout.fields), 2) if self.uses_inner_products else config.size**2
        self.deep = Deep(len(layout.fields) * config.size + product_count, config)

    def forward(self, inputs: Embedded) -> Tensor:
        if self.uses_inner_products:
            products = compute_inner_products(inputs.fields)
        else:
            field_sum = inputs.fields.sum(1, keepdim=True)
            products = (field_sum.mT * field_sum).flatten(1)
        return self.deep.on_fields(inputs, after=products)
