"""`token_logprobs`: how likely a sharded language model finds each token of a text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...parallel.loss.scores import Scores, ScoringRequest, score_logits
from ...parallel.sharding.model_state import state_of
from ..architectures.multimodal import decoder_of
from ..compat import Arguments, Method
from ..modules.vocabulary import Head
from .call import calling_head_by
from .context import OWN_TOKENS, average_gradients_over_cp, context_split_of
from .logits import finish_logits, forward_with_own_logits, no_logits, user_sees_logits

# The keyword under which a request reaches the model through DDP, FSDP2, DeepSpeed and PEFT.
# Its value has the keyword arguments of `run_scoring`.
SCORING = "tpa_scoring"


def token_logprobs(
    model: nn.Module, input_ids: Tensor, *, temperature: float = 1.0, **inputs: object
) -> Tensor:
    """Return the log-probability of each next token. Every rank must call it.

    No rank holds more than a chunk of the logits, now or for backward. The exception is a model
    whose logits your own code sees, through a hook or a subclass.

    Args:
        model: A sharded causal language model, or what wraps one.
        input_ids: The tokens, (B, length).
        temperature: What the logits are divided by.
        **inputs: Further arguments of the model, such as `attention_mask`.

    Returns:
        One for each token but the first, (B, length - 1), in float32 and with gradients.
    """
    if not any(isinstance(module, Head) for module in model.modules()):
        raise ValueError(
            "token_logprobs needs a causal language model from tpa.from_pretrained or "
            "tpa.parallelize"
        )
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {tuple(input_ids.shape)}; expected (batch, length)")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    request = {"targets": input_ids[:, 1:], "temperature": temperature, "with_statistics": False}
    return model(input_ids=input_ids, **inputs, **{SCORING: request})["logprobs"]


def run_scoring(
    model: PreTrainedModel,
    forward: Method,
    kwargs: Arguments,
    *,
    targets: Tensor,
    temperature: float,
    with_statistics: bool,
    columns: Tensor | None = None,
) -> dict[str, object]:
    """Score `targets` (B, T), which follow the tokens in `columns` (T,), or else the first T.

    Returns:
        The fields of `Scores`, and the model's `router_logits`.
    """
    kwargs = {"use_cache": False, **kwargs, "return_dict": True}
    kwargs.pop("labels", None)
    kwargs.pop("logits_to_keep", None)
    state = state_of(model)
    scored: slice | Tensor = slice(targets.shape[1]) if columns is None else columns

    if user_sees_logits(model):
        out = forward_with_own_logits(model, forward, kwargs)
        logits = out.logits[:, scored]
        head = next(module for module in model.modules() if isinstance(module, Head))
        scores = score_logits(
            logits if temperature == 1 else logits.float() / temperature,
            shard=head.shards["weight"],
            group=state.mesh.tp,
            targets=targets.to(logits.device),
            with_statistics=with_statistics,
        )
        return {**scores._asdict(), "router_logits": out.get("router_logits")}

    context_split = context_split_of(decoder_of(model), state, kwargs)
    finish = partial(finish_logits, model, temperature)
    if context_split:  # each rank scores all its tokens, and the wanted ones are picked afterwards
        average_gradients_over_cp(model.lm_head, state)
        all_targets = targets.new_zeros(len(targets), context_split.length)
        all_targets[:, scored] = targets
        own_targets = context_split.take(all_targets)
        head_call = _ScoringCall(own_targets, slice(None), finish, with_statistics)
    else:
        head_call = _ScoringCall(targets, scored, finish, with_statistics)
    with calling_head_by(head_call):
        out = forward(**kwargs, **{OWN_TOKENS: True})

    results: dict[str, object] = {"router_logits": out.get("router_logits")}
    for name, values in Scores(*head_call.fields)._asdict().items():
        if context_split and values is not None:
            values = context_split.gather(values)[:, scored]
        results[name] = values
    return results


@dataclass
class _ScoringCall:
    """Has the head score the targets in place of returning logits."""

    targets: Tensor
    columns: slice | Tensor  # of the tokens that they follow
    finish: Callable[[Tensor], Tensor]
    with_statistics: bool
    fields: tuple[Tensor, ...] = ()  # of the `Scores`, once the head has been called

    def __call__(self, head: Method, hidden: Tensor) -> Tensor:
        targets = self.targets.to(hidden.device)
        request = ScoringRequest(targets, self.finish, self.with_statistics)
        self.fields = head(hidden[:, self.columns], scoring=request)
        return no_logits(hidden)
