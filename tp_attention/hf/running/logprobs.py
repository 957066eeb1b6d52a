"""`token_logprobs`: how likely a sharded language model finds each token of a text."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast

from ...parallel.communication.collectives import keep_slice, pad_to
from ...parallel.layers.linear import ColumnParallelLinear
from ...parallel.layers.sequence import Gathered, enter
from ...parallel.layers.watchers import has_users_patch, is_library_code
from ...parallel.loss.scores import Scores, ScoringRequest, score
from ...parallel.sharding.model_state import state_of
from ..compat import Arguments, with_parts
from .call import is_generating
from .context import OWN_TOKENS, context_split_of, have_averaged

SCORING = (
    "tpa_scoring"  # the keyword under which a request goes through DDP, FSDP2, DeepSpeed and PEFT
)


class Head(ColumnParallelLinear):
    """`lm_head`. It scores within one call, around which ZeRO-3 gathers its weight."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *,
        gathered: Gathered | None = None,
        keep_split: bool = False,
        scoring: ScoringRequest | None = None,
    ) -> Tensor | tuple[Tensor | None, ...]:
        if (
            self.mesh.cp_size > 1 and is_generating()
        ):  # TP groups may round differently, and must pick the same token
            x = self.mesh.cp.all_gather(x)[0]
        if scoring is None:
            return super().forward(x, gathered=gathered, keep_split=keep_split)
        x, _ = enter(x, self.mesh.tp, False)
        return tuple(score(x, self.weight, self.bias, self.shards["weight"], self.mesh.tp, scoring))


def watches_logits(head: nn.Module) -> bool:
    """Whether the user has a hook or a patch on the head that sees its output, which must then be all the logits."""
    hooks = (hook for part in head.modules() for hook in part._forward_hooks.values())
    return has_users_patch(head) or not all(map(is_library_code, hooks))


def own_logits(head: Any, x: Tensor) -> Tensor:
    """This rank's columns of `head(x)`."""
    if watches_logits(head):
        return keep_slice(head(x), head.mesh.tp, -1, head.shards["weight"].slices)
    return head(x, keep_split=True)


def token_logprobs(
    model: nn.Module, input_ids: Tensor, *, temperature: float = 1.0, **inputs: object
) -> Tensor:
    """The log-probability of each next token, (B, length - 1), in float32 and with gradients. Every rank must call it.

    `model` is a sharded causal language model, or what wraps one, and `inputs` go to it. No rank holds more than a
    chunk of the logits, now or for backward.
    """
    if not any(isinstance(module, Head) for module in model.modules()):
        raise ValueError(
            "token_logprobs needs a causal language model from tpa.from_pretrained or tpa.parallelize"
        )
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {tuple(input_ids.shape)}; expected (batch, length)")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    request = {"targets": input_ids[:, 1:], "temperature": temperature, "with_statistics": False}
    return model(input_ids=input_ids, **inputs, **{SCORING: request})["logprobs"]


def run_scoring(
    model: PreTrainedModel,
    kwargs: Arguments,
    targets: Tensor,
    temperature: float,
    with_statistics: bool,
) -> dict[str, object]:
    """The fields of `Scores` for `targets`, which follow the first tokens of each row; and any `router_logits`."""
    if watches_logits(model.lm_head):
        raise ValueError(
            "token_logprobs never makes the logits that lm_head's hook or patch expects; remove it"
        )
    kwargs = {
        key: value for key, value in kwargs.items() if key not in ("labels", "logits_to_keep")
    }
    kwargs, state, count = {"use_cache": False} | kwargs, state_of(model), targets.shape[1]
    out = model.base_model(**kwargs | {"return_dict": True, OWN_TOKENS: True})
    hidden, targets = out.last_hidden_state, targets.to(out.last_hidden_state.device)
    if context_split := context_split_of(model.base_model, state, kwargs):
        have_averaged(model.lm_head, state)
        targets = context_split.take(pad_to(targets, 1, context_split.length))
    scoring = ScoringRequest(targets, partial(finish_logits, model, temperature), with_statistics)
    found = model.lm_head(hidden[:, : targets.shape[1]], scoring=scoring)
    scores = Scores(
        *(
            context_split.gather(x)[:, :count] if context_split and x is not None else x
            for x in found
        )
    )
    return scores._asdict() | {"router_logits": out.get("router_logits")}


def finish_logits(model: PreTrainedModel, temperature: float, product: Tensor) -> Tensor:
    """Whatever the model's own `forward` does after its head, such as a softcap."""
    decoder = {
        model.base_model_prefix: lambda *_, **__: MoeModelOutputWithPast(
            last_hidden_state=product[None]
        )
    }
    options = (
        {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}
    )
    logits = with_parts(model, lm_head=lambda x: x, **decoder)(
        return_dict=True, **options
    ).logits.squeeze(0)
    return logits if temperature == 1 else logits / temperature
