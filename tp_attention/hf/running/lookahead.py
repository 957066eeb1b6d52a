"""The loop of `generate` on a GPU, which queues the next step before it reads this one's token.

transformers' own loop asks after each token whether all rows have ended. The GPU then stands idle
while the host prepares the next step. Here that step is already running, and is taken back if it
turns out to be one too many. It is all that runs ahead: no token is sampled, and no code of the
caller's is called, that transformers' loop would not have.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput, GenerationMode

from ...cache.backup import StepBackup
from ...inference.graphs.capture import wait_for
from ...inference.sharded_cache import ShardedCache
from ...kernels.transfer import HostCopy
from ...parallel.sharding.model_state import state_of
from ..compat import CACHE, Arguments, Decoding, OwnLoop, pad_token_of
from .call import GenerateCall

_ONE_TOKEN_AT_A_TIME = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_OTHER_LOOPS = ("custom_generate", "synced_gpus", "assistant_model")
_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "is_assistant")
# Any other processor or criterion may read the device, and so wait for a stalled peer for ever.
_KNOWN_NOT_TO_READ = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.MaxLengthCriteria,
    transformers.EosTokenCriteria,
    transformers.StopStringCriteria,
)


def can_look_ahead(settings: Arguments, kwargs: Arguments) -> bool:
    """Whether this call of `generate` is a plain one whose steps replay from a graph."""
    cache = kwargs.get(CACHE)
    if not isinstance(cache, ShardedCache) or cache.runner.obstacle:
        return False
    if any(kwargs.get(name) for name in _OTHER_LOOPS) or any(map(settings.get, _OTHER_OUTPUTS)):
        return False
    config = GenerationConfig()
    vars(config).update(settings)
    return config.get_generation_mode() in _ONE_TOKEN_AT_A_TIME


@dataclass
class LookaheadLoop(OwnLoop):
    """What `generate` takes as `custom_generate`. Every rank must run it.

    Attributes:
        call: The call of `generate` that it serves.
        starts_over: Whether the step after a text of that length empties the cache.
    """

    call: GenerateCall
    starts_over: Callable[[int], bool]

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        streamer: BaseStreamer | None = None,
        tokenizer: object = None,
        synced_gpus: bool = False,
        **model_kwargs: object,
    ) -> Tensor | GenerateDecoderOnlyOutput:
        cache = model_kwargs[CACHE]
        assert isinstance(cache, ShardedCache)
        mesh = state_of(model).mesh
        callbacks = [*logits_processor, *stopping_criteria]
        self.call.waits = any(type(each) not in _KNOWN_NOT_TO_READ for each in callbacks)
        decoding = Decoding(model, model_kwargs)
        text = _Text(input_ids, logits_processor, stopping_criteria, generation_config)
        logits = decoding.prefill(input_ids, generation_config)
        is_first_token = True  # which should not wait for the capture of a graph
        while True:
            report = HostCopy(text.extend(logits))
            backup = None
            if not is_first_token and self._can_take_back(text, cache):
                backup = StepBackup(cache.store, len(input_ids))
                logits = decoding.step(text.ids)
            is_first_token = False

            wait_for(report, mesh)
            tokens, is_open = report.tolist()
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))
            if not any(is_open):
                break
            if backup is None:
                logits = decoding.step(text.ids)

        if backup is not None:
            backup.restore()
            wait_for(HostCopy(text.is_open), mesh)  # no collective may outlast the call
        if streamer is not None:
            streamer.end()
        return text.result(cache)

    def _can_take_back(self, text: "_Text", cache: ShardedCache) -> bool:
        """Whether there may be a next step, and it could be undone."""
        has_room = cache.get_seq_length() < cache.max_tokens
        return has_room and not text.is_at_limit and not self.starts_over(text.ids.shape[1])


class _Text:
    """The rows so far, and the choice of their next tokens. It reads nothing from the device."""

    def __init__(
        self,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
    ) -> None:
        self.ids = ids
        self.is_open = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        self._processors = processors
        self._criteria = criteria
        self._config = config
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._scores: tuple[Tensor, ...] | None = None
        self._logits: tuple[Tensor, ...] | None = None
        if config.return_dict_in_generate and config.output_scores:
            self._scores = ()
        if config.return_dict_in_generate and config.output_logits:
            self._logits = ()

    @property
    def is_at_limit(self) -> bool:
        limit = self._criteria.max_length
        return limit is not None and self.ids.shape[1] >= limit

    def extend(self, logits: Tensor) -> Tensor:
        """Choose from `logits` (rows, vocabulary). Return the tokens and `is_open`, (2, rows)."""
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self._processors(self.ids, logits)
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits,)

        if self._config.do_sample:
            tokens = scores.softmax(1).multinomial(1)[:, 0]
        else:
            tokens = scores.argmax(1)
        if self._pads:
            tokens = tokens.where(self.is_open, pad_token_of(self._config))
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.is_open = self.is_open & ~self._criteria(self.ids, self._scores)
        return torch.stack([tokens, self.is_open])

    def result(self, cache: ShardedCache) -> Tensor | GenerateDecoderOnlyOutput:
        if not self._config.return_dict_in_generate:
            return self.ids
        return GenerateDecoderOnlyOutput(
            sequences=self.ids, scores=self._scores, logits=self._logits, **{CACHE: cache}
        )
