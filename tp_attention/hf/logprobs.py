"""`token_logprobs`: how likely a sharded language model finds each token of a text."""

from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast

from ..parallel.layers import ColumnParallelLinear
from ..parallel.scores import Scores, Scoring, score
from ..parallel.sequence import Gathered, enter
from .compat import Arguments, with_parts

SCORING = "tpa_scoring"  # the keyword under which a request goes through DDP, FSDP2, DeepSpeed and PEFT


class Head(ColumnParallelLinear):
    """`lm_head`. It scores within one call, around which ZeRO-3 gathers its weight."""

    def forward(  # type: ignore[override]
        self, x: Tensor, *, gathered: Gathered | None = None, keep_split: bool = False, scoring: Scoring | None = None
    ) -> Tensor | tuple[Tensor | None, ...]:
        if scoring is None:
            return super().forward(x, gathered=gathered, keep_split=keep_split)
        x, _ = enter(x, self.mesh.tp, False)
        return tuple(score(x, self.weight, self.bias, self.shards["weight"], self.mesh.tp, scoring))


def token_logprobs(model: nn.Module, input_ids: Tensor, *, temperature: float = 1.0, **inputs: object) -> Tensor:
    """The log-probability of each next token, (B, length - 1), in float32 and with gradients. Every rank must call it.

    `model` is a sharded causal language model, or what wraps one, and `inputs` go to it. No rank holds more than a
    chunk of the logits, now or for backward.
    """
    if not any(isinstance(module, Head) for module in model.modules()):
        raise ValueError("token_logprobs needs a causal language model from tpa.from_pretrained or tpa.parallelize")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {tuple(input_ids.shape)}; expected (batch, length)")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    request = {"targets": input_ids[:, 1:], "temperature": temperature, "with_statistics": False}
    return model(input_ids=input_ids, **inputs, **{SCORING: request})["logprobs"]


def run_scoring(
    model: PreTrainedModel, kwargs: Arguments, targets: Tensor, temperature: float, with_statistics: bool
) -> dict[str, object]:
    """The fields of `Scores` for `targets`, which follow the first tokens of each row; and any `router_logits`."""
    kwargs = {key: value for key, value in kwargs.items() if key not in ("labels", "logits_to_keep")}
    out = model.base_model(**{"use_cache": False} | kwargs | {"return_dict": True})
    hidden = out.last_hidden_state
    scoring = Scoring(targets.to(hidden.device), partial(_finish, model, temperature), with_statistics)
    scores = Scores(*model.lm_head(hidden[:, : targets.shape[1]], scoring=scoring))
    return scores._asdict() | {"router_logits": out.get("router_logits")}


def _finish(model: PreTrainedModel, temperature: float, product: Tensor) -> Tensor:
    """Whatever the model's own `forward` does after its head, such as a softcap."""
    decoder = {model.base_model_prefix: lambda *_, **__: MoeModelOutputWithPast(last_hidden_state=product[None])}
    options = {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}
    logits = with_parts(model, lm_head=lambda x: x, **decoder)(return_dict=True, **options).logits[0]
    return logits if temperature == 1 else logits / temperature
