"""Score completions in one row without padding, which holds a prompt once for all its samples."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..attention.core.branches import FORKS, Fork
from ..attention.delta import recurrences_of
from ..hf.running.logprobs import SCORING
from ..parallel.sharding.model_state import mesh_of


class CompletionScores(NamedTuple):
    """Both tensors are (rows, width), with 0 for padding. The entropy has no gradient."""

    logprobs: Tensor
    entropy: Tensor | None
    router_logits: tuple[Tensor, ...]


@dataclass
class _Row:
    """The model's input, as it is built."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    # These three have an entry for each token that is scored.
    targets: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)  # of the token before it in `ids`
    places: list[int] = field(default_factory=list)  # in the flattened result

    def add_fork(self, prompt: tuple[int, ...], completions: dict[int, list[int]]) -> None:
        """Add a prompt and its completions, which are keyed by their places in the result."""
        # Each branch begins with the prompt's last token, which predicts its first.
        *prefix, last = prompt
        self._add_tokens(prefix, start=0)
        for place, completion in completions.items():
            self.targets += completion
            self.columns += range(len(self.ids), len(self.ids) + len(completion))
            self.places += range(place, place + len(completion))
            self._add_tokens([last, *completion], start=len(prefix))
        self.forks.append(Fork(len(prefix), [1 + len(each) for each in completions.values()]))

    def _add_tokens(self, ids: list[int], start: int) -> None:
        self.ids += ids
        self.positions += range(start, start + len(ids))


def score_completions(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    *,
    width: int,
    temperature: float,
    with_entropy: bool,
    with_router_logits: bool,
) -> CompletionScores:
    """Return the log-probabilities of the completions' tokens. Every rank must call it.

    Args:
        model: A sharded causal language model, or what wraps one.
        input_ids: (rows, length). The last `width` columns are the completions, which are padded
            on the right. The others are the prompts.
        attention_mask: (rows, length), with 0 for padding.
        width: The number of columns that the completions take.
        temperature: What the logits are divided by.
        with_entropy: Whether the entropy is wanted.
        with_router_logits: Whether the router logits of each row's own tokens are wanted.
    """
    # A recurrence and context parallelism know only plain documents, and the loss that balances
    # experts counts a prompt once for each of its rows.
    shares = not (with_router_logits or recurrences_of(model) or mesh_of(model).cp_size > 1)
    row = _Row()
    for prompt, completions in _by_prompt(input_ids, attention_mask, width, shares):
        row.add_fork(prompt, completions)

    def as_tensor(numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=input_ids.device)

    # If every completion is masked, one token is scored in vain, so that backward has a graph.
    request = {
        "targets": as_tensor(row.targets or [0])[None],
        "columns": as_tensor(row.columns or [0]),
        "temperature": temperature,
        "with_statistics": with_entropy,
    }
    options: dict[str, object] = {SCORING: request}
    if shares:
        options[FORKS] = row.forks
    if with_router_logits:
        options["output_router_logits"] = True
    out = model(
        input_ids=as_tensor(row.ids)[None], position_ids=as_tensor(row.positions)[None], **options
    )

    def in_rows(values: Tensor) -> Tensor:
        flat = values.new_zeros(len(input_ids) * width)
        flat = flat.index_copy(0, as_tensor(row.places), values[0, : len(row.places)])
        return flat.view(-1, width)

    entropy = in_rows(out["entropy"]) if with_entropy else None
    return CompletionScores(in_rows(out["logprobs"]), entropy, out["router_logits"] or ())


def _by_prompt(
    input_ids: Tensor, attention_mask: Tensor, width: int, shares: bool
) -> Iterable[tuple[tuple[int, ...], dict[int, list[int]]]]:
    """Take off the padding, and pair prompts with their completions by place in the result."""
    all_ids = input_ids.cpu()
    all_real = attention_mask.bool().cpu()
    alone = []
    together: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(dict)
    for index, (ids, is_real) in enumerate(zip(all_ids, all_real, strict=True)):
        prompt = tuple(ids[:-width][is_real[:-width]].tolist())
        completion = ids[-width:][is_real[-width:]].tolist()
        alone.append((prompt, {index * width: completion}))
        together[prompt][index * width] = completion
    return together.items() if shares else alone
