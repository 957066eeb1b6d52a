"""What the probe runs on a miniature, whole and sharded, to compare the two."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ...attention.batch import BATCH
from ...inference.sharded_cache import ShardedCache
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.sequence import gather_sequence
from ...parallel.sharding.model_state import state_of
from ..compat import CACHE
from ..running.logprobs import token_logprobs
from .miniature import WINDOW
from .plans import layers_of

_ROWS = 2
_LENGTH = 2 * WINDOW + 3
_PADDING = 2  # tokens at the start of the second row
_CACHED_PASSES = {
    "prompt": slice(0, WINDOW + 2),
    "chunk": slice(WINDOW + 2, _LENGTH - 1),
    "step": slice(_LENGTH - 1, _LENGTH),
}


class Exercise:
    """A forward and a backward pass, and then a prompt in two chunks and a step with a cache."""

    def __init__(self, model: PreTrainedModel, jump: int, mesh: Mesh | None) -> None:
        """Prepare the inputs.

        Args:
            model: A miniature.
            jump: What the positions skip in the middle of each row.
            mesh: The mesh that the model is sharded over, or None if it is whole.
        """
        self.model = model
        self.mesh = mesh
        self.has_head = hasattr(model, "lm_head")
        self.has_router = hasattr(model.config, "output_router_logits")
        self.results: dict[str, Tensor] = {}

        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(1, model.config.vocab_size, (_ROWS, _LENGTH), generator=generator)
        columns = torch.arange(_LENGTH)
        self.is_real = columns >= torch.tensor([[0], [_PADDING]])
        self.positions = columns.where(columns <= WINDOW, columns + jump).repeat(_ROWS, 1)

    def run(self) -> dict[str, Tensor]:
        """Return every result under the name that an error gives it. Gradients stay in `.grad`."""
        out = self._train()
        with torch.no_grad():
            if self.has_head:
                self._score(out.logits)
            self._decode()
        return self.results

    def _train(self) -> ModelOutput:
        options: dict[str, object] = {"use_cache": False}
        if self.has_head:
            follows_real_token = self.is_real.cumsum(1) > 1
            options["labels"] = self.ids.where(follows_real_token, -100)
        if self.has_router:
            options["output_router_logits"] = True
        out = self._forward("in a forward pass", slice(0, _LENGTH), options)

        loss = out.loss if self.has_head else out[0][self.is_real].sin().mean()
        balancing_loss = out.get("aux_loss")
        if torch.is_tensor(balancing_loss):
            self.results["the balancing loss"] = balancing_loss
            loss = loss + balancing_loss
        self.results["the loss"] = loss
        loss.backward()
        return out

    def _score(self, logits: Tensor) -> None:
        if self.mesh is None:
            next_ids = self.ids[:, 1:, None]
            logprobs = logits[:, :-1].log_softmax(2).gather(2, next_ids).squeeze(2)
        else:
            logprobs = token_logprobs(
                self.model,
                self.ids,
                attention_mask=self.is_real.long(),
                position_ids=self.positions,
            )
        self.results["the log-probabilities"] = logprobs[self.is_real[:, :-1]]

    def _decode(self) -> None:
        cache = None  # a whole model makes its own
        if self.mesh is not None:
            cache = ShardedCache(self.model, _LENGTH, _ROWS)
        for name, tokens in _CACHED_PASSES.items():
            options: dict[str, object] = {CACHE: cache, "use_cache": True}
            if self.has_router:
                options["output_router_logits"] = False
            cache = self._forward(f"for a {name} with a cache", tokens, options).get(CACHE)

    def _forward(self, occasion: str, tokens: slice, options: dict[str, object]) -> ModelOutput:
        """Run some of the tokens, and keep the output of each layer and of the model."""
        with ExitStack() as hooks:
            for index, layer in enumerate(layers_of(self.model)):
                name = f"the output of layer {index} ({type(layer).__name__}) {occasion}"
                hook = partial(self._keep_layer_output, name, tokens)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            out = self.model(
                input_ids=self.ids[:, tokens],
                attention_mask=self.is_real[:, : tokens.stop].long(),
                position_ids=self.positions[:, tokens],
                **options,
            )
        output = out.logits if self.has_head else out[0]
        self.results[f"the output {occasion}"] = output[self.is_real[:, tokens]]
        return out

    def _keep_layer_output(
        self, name: str, tokens: slice, layer: nn.Module, args: tuple, kwargs: dict, output: Tensor
    ) -> None:
        output = output.detach()
        batch = kwargs.get(BATCH)
        if self.mesh is not None and batch is not None:
            if state_of(self.model).sequence_parallel:
                output = gather_sequence(output, self.mesh, batch.length)
            if batch.context_split:
                output = batch.context_split.gather(output)
        self.results[name] = output[self.is_real[:, tokens]]
