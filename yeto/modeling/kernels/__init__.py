"""The operations that vendors have fast calls for. Each has a plain form in torch, which is the default here.

`selection.kernels_for` tries the fast ones on the device.
"""

from dataclasses import dataclass, field

from yeto.modeling.kernels.attention import VarlenAttention
from yeto.modeling.kernels.convolution import Convolution, plain_convolution
from yeto.modeling.kernels.delta_rule import DeltaRule, plain_delta_rule
from yeto.modeling.kernels.grouped import GroupedProduct, plain_grouped_product
from yeto.modeling.kernels.sparse import SparseAttention, plain_sparse_attention
from yeto.modeling.kernels.stretches import Fuser


@dataclass(frozen=True)
class Kernels:
    attention: VarlenAttention | None = None
    """Without one, each sequence goes through torch's own attention."""
    grouped_product: GroupedProduct = plain_grouped_product
    convolution: Convolution = plain_convolution
    delta_rule: DeltaRule = plain_delta_rule
    sparse_attention: SparseAttention = plain_sparse_attention
    fused_adam: bool = False
    fuser: Fuser | None = None
    """Without one, the model's own code computes its norms, gates and the like."""
    report: dict[str, str] = field(default_factory=dict, compare=False)
    """For each operation that was tried, the call that was taken, and why a faster one was not."""
