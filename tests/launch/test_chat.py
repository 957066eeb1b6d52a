"""Which tokens of a conversation are learned, under small templates and those that TRL ships."""

import re
from datetime import date
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken

from tp_attention.launch import text
from tp_attention.launch.chat import Chat
from tp_attention.launch.data_sets.rows import understand

TURNS = (
    "{% for m in messages %}<{{ m.role }}>BODY<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PLAIN = TURNS.replace("BODY", "{{ m.content | trim }}")
SYSTEM_GOES_LAST = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "<s>{% for m in messages[1:] %}"
    "{% if m.role == 'user' %}[INST]{{ messages[0].content if m == last }} {{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
FORGETS = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
CALLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS.replace(
    "BODY", "{{ m.content }}{% for c in m.tool_calls %}[CALL]{{ c.function.name }}{% endfor %}"
)
BARE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n\n' if not loop.last }}{% endfor %}"
)
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [
        {"id": "abcdefghi", "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}
    ],
}
TOOLS = [
    {
        "name": "clock",
        "description": "Tells the time.",
        "parameters": {
            "type": "object",
            "properties": {"zone": {"type": "string", "description": "Where."}},
        },
    }
]


def tokenizer_with(
    template,
    controls=("<s>", "</s>", "<end>", "<user>", "<assistant>", "[CALL]"),
    spaces=False,
    **flags,
):
    """With `spaces`, it puts one before each piece of text, as SentencePiece does."""
    level = tokenizers.pre_tokenizers.ByteLevel
    names = ["▁", *map(chr, range(10, 127))] if spaces else sorted(level.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: index for index, name in enumerate(names)}, [])
    )
    if spaces:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.decoder = tokenizers.decoders.Metaspace()
    else:
        backend.pre_tokenizer = level(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(name, special=True, **flags) for name in controls])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def turns(*texts):
    """Make messages from texts that begin with the first letter of their role."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [
        {"role": roles[each[0]], "content": each[2:]} if isinstance(each, str) else each
        for each in texts
    ]


def label(tokenizer, messages, **row):
    """The result, and each run of learned tokens as text."""
    found = Chat(tokenizer, date.today()).label(*understand({"messages": messages} | row))
    runs = groupby(zip(found.learned, found.ids.tolist(), strict=True), lambda pair: pair[0])
    return found, [
        tokenizer.decode([token for _, token in run]) for is_learned, run in runs if is_learned
    ]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (SYSTEM_GOES_LAST, turns("s Be brief.", "u Sky?", "a Blue."), ["Blue.</s>"]),
        (
            SYSTEM_GOES_LAST,
            turns("s Be brief.", "u Sky?", "a Blue.", "u Sea?", "a Sky?"),
            ["Blue.</s>", "Sky?</s>"],
        ),
        (
            FORGETS,
            turns(
                "u Q",
                "a <think>x</think>One",
                "t 12",
                "a <think>y</think>Two",
                "u Q",
                "a <think>z</think>Three",
            ),
            ["One<end>", "Two<end>", "<think>z</think>Three<end>"],
        ),
        (CALLS, turns("u Time?", CALL, "t 12", "a Noon."), ["[CALL]clock<end>", "Noon.<end>"]),
        (
            PLAIN,
            turns("u a", {"role": "assistant", "content": "No", "weight": 0}, "u a", "a a"),
            ["a<end>"],
        ),
        (
            PLAIN,
            turns("u a", "a  ?! \n", "u ", "a ", "a two", "u ..."),
            ["?!<end>", "<end>", "two<end>"],
        ),
        (PLAIN, turns("a Hello", "u Hi", "a <b>"), ["<b><end>"]),
        (
            BARE + "{{ '\n\nassistant: ' if add_generation_prompt }}",
            turns("u a", "a b", "u c", "a d"),
            ["b", "d</s>"],
        ),
    ],
)
@pytest.mark.parametrize("rstrip", [False, True])
def test_each_reply_is_learned_with_its_end_and_nothing_else(template, messages, expected, rstrip):
    tokenizer = tokenizer_with(template, rstrip=rstrip)
    found, learned = label(tokenizer, messages)
    assert learned == expected
    assert found.is_whole == (template != FORGETS)
    conversation = understand({"messages": messages})
    rendered = tokenizer.apply_chat_template(conversation.messages)["input_ids"]
    assert found.ids.tolist()[: len(rendered)] == rendered
    assert found.endings == {tokenizer.encode(expected[-1])[-1]}


@pytest.mark.parametrize(
    "printed",
    ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"],
)
def test_a_calls_arguments_are_learned_as_json_however_the_template_takes_them(printed):
    tokenizer = tokenizer_with(
        CALLS.replace("c.function.name", f"c.function.name }}}}{{{{ {printed}")
    )
    assert label(tokenizer, turns("u Time?", CALL))[1] == ['[CALL]clock{"zone": "UTC"}<end>']


def test_tools_stand_in_the_prompt_and_a_template_that_drops_them_is_refused():
    tokenizer = tokenizer_with(CALLS)
    found, learned = label(tokenizer, turns("u Time?", CALL), tools=TOOLS)
    assert "Tells the time." in tokenizer.decode(found.ids)
    assert learned == ["[CALL]clock<end>"]
    assert found.is_whole
    with pytest.raises(ValueError, match='drops "tools"'):
        label(tokenizer_with(PLAIN), turns("u Time?", "a Noon."), tools=TOOLS)
    with pytest.raises(ValueError, match="drops a tool call"):
        label(tokenizer_with(PLAIN), turns("u Time?", CALL, "t 12", "a Noon."))
    with pytest.raises(ValueError, match="drops the message of the system"):
        label(
            tokenizer_with(PLAIN.replace("in messages", "in messages[1:]")),
            turns("s Be brief.", "u Time?", "a No."),
        )


def test_of_several_templates_a_row_gets_the_one_that_transformers_picks():
    # This one fails without tools.
    with_tools = "{{ tools[0].function.name }}" + CALLS.replace("<end>", "</s>")
    tokenizer = tokenizer_with({"default": PLAIN, "tool_use": with_tools})
    chat = turns("u Time?", CALL, "t 12", "a Noon.")
    found, learned = label(tokenizer, chat, tools=TOOLS)
    messages, options = understand({"messages": chat, "tools": TOOLS})
    assert found.ids.tolist() == tokenizer.apply_chat_template(messages, **options)["input_ids"]
    assert learned == ["[CALL]clock</s>", "Noon.</s>"]
    assert label(tokenizer, turns("u Time?", "a Noon."))[1] == ["Noon.<end>"]


@pytest.mark.parametrize("spaces", [False, True])
def test_control_tokens_in_a_message_stay_text_and_gain_no_spaces(spaces):
    tokenizer = tokenizer_with(PLAIN, spaces=spaces)
    said = "a<s>old</s>b <<end>end>"
    question = turns(f"u {said}")
    found, learned = label(tokenizer, question + turns(f"a {said}"))
    prompt = Chat(tokenizer, date.today()).prompt(question)
    assert learned == [f"{said}<end>"]
    assert found.ids.tolist()[: len(prompt)] == prompt
    assert tokenizer.decode(prompt, skip_special_tokens=True).strip() == said

    acting = Chat(tokenizer, date.today(), control_tokens=True).prompt(question)
    theirs = tokenizer.apply_chat_template(question, add_generation_prompt=True)
    assert acting == theirs["input_ids"]


def test_the_work_is_linear_in_the_turns(monkeypatch):
    tokenizer = tokenizer_with(CALLS)
    render = tokenizer.apply_chat_template
    rendered = []

    def counting(messages, **options):
        rendered.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    messages = turns("u Go", *[CALL, "t 12"] * 100, *["a b", "u c"] * 50, *["a b", "u "] * 50)
    _, learned = label(tokenizer, messages)
    assert len(learned) == 200
    assert sum(rendered) < 8 * len(messages)


@pytest.mark.parametrize("spaces", [False, True])
def test_a_long_text_has_the_tokens_of_the_whole(real_tokenizer, spaces, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 50)
    monkeypatch.setattr(text, "MARGIN", 30)
    long = Path(text.__file__).read_text()
    if spaces:
        tokenizer = tokenizer_with(PLAIN, spaces=True)
    else:
        tokenizer = real_tokenizer
        long += "日本語の🙂文章。" * 40
    encoder = text.Encoder(tokenizer)
    expected = tokenizer(long, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert encoder.encode(long)[0].tolist() == expected

    runs = "ab" * 500 + "=" * 999
    assert tokenizer.decode(encoder.encode(runs)[0]).replace(" ", "") == runs


FAMILIES = [
    "deepseek_r1*",
    "gemma",
    "gemma3",
    "gptoss",
    "llama3*",
    "mistral",
    "mistral_v?",
    "olmo3*",
    "phi*",
    "qwen2*",
    "qwen3*",
    "smollm2",
]


def real_templates():
    trl = find_spec("trl")
    if trl is None:
        return []
    folder = Path(trl.origin).with_name("chat_templates")
    paths = {path for family in FAMILIES for path in folder.glob(f"{family}.jinja")}
    return sorted(path for path in paths if not path.stem.endswith(("training", "vl")))


@pytest.mark.parametrize("path", real_templates(), ids=lambda path: path.stem)
def test_real_templates_teach_each_reply_to_its_end_and_no_prompt(path):
    template = path.read_text()
    names = set(re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template))
    tokenizer = tokenizer_with(template, ["<s>", "</s>", *sorted(names)])
    plain = turns("u Sky?", "a Blue.", "u Grass?", "a Green.")
    if path.stem not in ("gemma", "mistral_v3"):
        plain = turns("s Be brief.") + plain
    cases = [(plain, {}, ["Blue.", "Green."])]
    if "tool_calls" in template and not path.stem.startswith(("deepseek", "mistral_v2")):
        result = {"role": "tool", "content": "1200", "tool_call_id": "abcdefghi"}
        with_call = turns("u Time?", CALL, result, "a Noon.")
        cases.append((with_call, {"tools": TOOLS}, ["UTC", "Noon."]))

    of_a_prompt = re.compile(r"brief|Sky|Grass|Time|1200|Tells|assistant|user|model|INST")
    for messages, more, replies in cases:
        found, learned = label(tokenizer, messages, **more)
        assert len(learned) == 2, learned
        for reply, run in zip(replies, learned, strict=True):
            assert reply in run, learned
            assert tokenizer.encode(run)[-1] in found.endings, learned
            assert not of_a_prompt.search(run), learned
