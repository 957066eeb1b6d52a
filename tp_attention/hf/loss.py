"""The causal-LM loss from logits that stay split by vocabulary."""

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..parallel.collectives import gather_slices
from ..parallel.loss import vocab_parallel_cross_entropy
from ..parallel.mesh import Mesh
from .compat import with_parts


def forward_with_split_logits(model: PreTrainedModel, /, **kwargs: object) -> CausalLMOutputWithPast:
    """The model's own `forward`, with its softcap or scale, around a head that does not gather.

    Outside training the logits are gathered afterwards.
    """
    head = model.lm_head
    out = with_parts(model, lm_head=partial(head, keep_split=True))(**kwargs)
    logits = None if model.training else gather_slices(out.logits, head.mesh.tp, -1, head.shards["weight"].slices)
    return type(out)(**{**out, "logits": logits})


@dataclass
class VocabParallelLoss:
    """transformers' causal-LM loss, on this rank's share of the logits or on whole ones."""

    mesh: Mesh

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        mesh = Mesh() if logits.shape[-1] == vocab_size else self.mesh
        return vocab_parallel_cross_entropy(
            logits, shift_labels, vocab_size, mesh, ignore_index=ignore_index, num_items_in_batch=num_items_in_batch
        )
