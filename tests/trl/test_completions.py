"""Completions that share their prompt, against transformers on each row alone."""

import copy
from importlib.util import find_spec

import pytest
import torch

import tp_attention as tpa
from tests.architectures import small_config, small_model
from tests.hf.test_hybrids import MODELS as RECENT
from tests.hf.test_hybrids import checked
from tests.models import cast, close, gradients, tokens
from tests.recent import text_model
from tests.targets import Slow, cases

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
WIDTH = 5
PROMPTS = [tokens(1, length, seed)[0] % 50 for seed, length in enumerate((9, 1, 4))]
# Each row's prompt, and the length of its completion
ROWS = [(0, 5), (2, 1), (0, 2), (1, 3), (0, 0), (1, 4), (0, 3)]


def padded_rows():
    ids = tokens(len(ROWS), 9 + WIDTH, seed=7) % 50
    mask = torch.zeros_like(ids)
    for row, (prompt, length) in enumerate(ROWS):
        start = 9 - len(PROMPTS[prompt])
        ids[row, start:9] = PROMPTS[prompt]
        mask[row, start : 9 + length] = 1
    return ids, mask


def compare(mesh, target, family, sequence_parallel, lengths):
    from tp_attention.trl.completions import score_completions

    reference = text_model(family) if family in RECENT else small_model(small_config(family))
    model = tpa.parallelize(target.put(copy.deepcopy(reference)), mesh, sequence_parallel)
    ids, mask = padded_rows()
    factors = torch.linspace(-1, 2, len(ROWS) * WIDTH).view(-1, WIDTH)

    def each_alone(dtype):
        whole = cast(reference, dtype)
        logprobs = torch.zeros(len(ROWS), WIDTH)
        entropy = torch.zeros(len(ROWS), WIDTH)
        for row, (_, length) in enumerate(ROWS):
            if length:
                text = ids[row, mask[row].bool()]
                all_logprobs = (whole(text[None]).logits[0].float() / 0.7).log_softmax(1)
                own = all_logprobs[-length - 1 : -1]
                logprobs[row, :length] = own.gather(1, text[-length:, None])[:, 0]
                entropy[row, :length] = -(own.exp() * own).sum(1)
        (logprobs * factors).sum().backward()
        return {"logprobs": logprobs, "entropy": entropy} | gradients(whole)

    seen = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["input_ids"].numel()), with_kwargs=True
    )

    def score(mask):
        return score_completions(
            model,
            target.put(ids),
            target.put(mask),
            width=WIDTH,
            temperature=0.7,
            with_entropy=True,
            with_router_logits=False,
        )

    scores = score(mask)
    (scores.logprobs * factors.to(mesh.device)).sum().backward()
    found = {"logprobs": scores.logprobs, "entropy": scores.entropy} | tpa.full_gradients(model)
    measure = checked(target) if family in RECENT else target  # as in those models' own tests
    measure.check(found, each_alone)
    assert seen == [lengths]

    model.zero_grad()
    mask[:, -WIDTH:] = 0
    score(mask).logprobs.sum().backward()
    close(max(x.abs().max() for x in gradients(model).values()).cpu().float(), torch.tensor(0.0))


SHARED = 8 + 3 + 7 + 18  # the prefixes, each row's last prompt token, and the completions
ALONE = 4 * 9 + 2 * 1 + 4 + 18


@cases(
    "ranks family sequence_parallel lengths",
    [
        (3, "gemma2", True, SHARED),
        Slow((2, "deepseek_v3", False, SHARED)),
        Slow((2, "gpt_oss", False, SHARED)),
        Slow((2, "gemma4", False, SHARED)),
        Slow((2, "qwen3_5", False, ALONE)),
    ],
    gpu=[(1, "gemma2", False, SHARED)],
)
def test_a_prompt_is_computed_once_and_gives_each_rows_own_scores_and_gradients(
    target, ranks, family, sequence_parallel, lengths
):
    target.run(ranks, compare, family, sequence_parallel, lengths)
