import random

import pytest

from tp_attention import plan_heads


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "queries"),
    [
        (9, 3, 2, [6, 3]),
        (14, 2, 4, [4, 3, 4, 3]),
        (9, 3, 4, [2, 1, 3, 3]),
        (40, 10, 4, [12, 12, 8, 8]),
    ],
)
def test_known_plans(heads, kv_heads, ranks, queries):
    assert [len(rank.q) for rank in plan_heads(heads, kv_heads, ranks)] == queries


def test_every_plan_covers_each_head_once_and_is_plain_balanced_gqa():
    draw = random.Random(0)
    for _ in range(2000):
        kv_heads = draw.randint(1, 12)
        group = draw.randint(1, 9)
        ranks = draw.randint(1, kv_heads * group)
        plan = plan_heads(kv_heads * group, kv_heads, ranks)
        assert len(plan) == ranks
        assert [head for rank in plan for head in rank.q] == list(range(kv_heads * group))
        for q, kv in plan:
            assert q
            evenly_repeated = [head for head in kv for _ in range(len(q) // len(kv))]
            assert [head // group for head in q] == evenly_repeated
        holders = [[len(rank.q) for rank in plan if head in rank.kv] for head in range(kv_heads)]
        for counts in ([len(rank.kv) for rank in plan], [len(each) for each in holders], *holders):
            assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((9, 3, 12), "12 ranks exceed the 9.*1 to 9"),
        ((9, 2, 1), "multiple"),
        ((8, 2, 0), "positive"),
    ],
)
def test_impossible_plans_are_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        plan_heads(*shape)
