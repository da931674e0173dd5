"""Rewards and conversations."""

import asyncio
import shutil
from unittest import mock

import pytest

from megatron_rl import Problem, Response
from megatron_rl.config.schema import DataConfig, RewardConfig
from megatron_rl.models.hub import TOKENIZER_FILES, model_folder
from megatron_rl.runtime.errors import RunError
from megatron_rl.tasks.chat import Chat
from megatron_rl.tasks.conversation import Conversation
from megatron_rl.tasks.reward_pool import RewardPool
from megatron_rl.tasks.rewards import RewardCall
from tests.helpers.support import REAL_MODEL


@pytest.mark.parametrize(
    ("function", "troubles"),
    [
        (
            "troubled",
            {
                "raise": "no such thing",
                "hang": "timeout_seconds",
                "exit": "exit code 3",
                "text": "a number",
                "none": "a number",
            },
        ),
        ("troubled_async", {"hang": "timeout_seconds"}),
    ],
)
def test_a_failing_reward_is_an_error_and_the_pool_goes_on(function, troubles):
    async def scenario():
        pool = RewardPool(RewardConfig(fn=f"tests/helpers/user_code.py:{function}", workers=1, timeout_seconds=0.5))
        await pool.start()
        for answer, message in troubles.items():
            with pytest.raises(RunError, match=message):
                await pool.score(RewardCall(Problem("p", answer), Response("a"), None))
            assert (await pool.score(RewardCall(Problem("p", "fine"), Response("a"), None))).reward > 0
        pool.close()

    asyncio.run(scenario())


def test_an_async_reward_that_blocks_costs_only_the_call_that_hangs():
    async def scenario():
        pool = RewardPool(RewardConfig(fn="tests/helpers/user_code.py:troubled_async", workers=1, timeout_seconds=0.5))
        await pool.start()

        def together(answers):
            calls = (pool.score(RewardCall(Problem("p", answer), Response("a"), None)) for answer in answers)
            return asyncio.gather(*calls, return_exceptions=True)

        results = await together(["block", "fine", "fine"])
        pool.close()
        return [isinstance(result, RunError) for result in results]

    assert asyncio.run(scenario()) == [True, False, False]


def test_an_odd_split_is_carried_over_and_the_rest_follows_the_template():
    chat = Chat(model_folder(REAL_MODEL, TOKENIZER_FILES), DataConfig())
    odd = [token for letter in "Paris" for token in chat.encode(letter)]
    assert odd != chat.encode("Paris")
    for ending in ([], [chat.tokenizer.eos_token_id]):
        conversation = Conversation(chat, "Capital?")
        first = conversation.tokens
        conversation.advance(Response("Paris", odd + ending), "Sure?")
        assert conversation.tokens[: len(first) + len(odd)] == first + odd
        assert chat.decode(conversation.tokens, special=True) == chat.render(conversation.messages)


def chat_with(template, model, folder, **settings):
    shutil.copytree(model(), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return Chat(folder, DataConfig(**settings))


FORGETFUL = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.content.split('</think>')[-1] | trim }}<|end|>{% endfor %}"
    "<|start|>{% if enable_thinking is false %}</think>{% endif %}"
)


@pytest.mark.parametrize(("follow", "kept"), [(True, "4"), (False, "hm</think>4")])
def test_a_template_that_rewrites_history(follow, kept, model, tmp_path):
    chat = chat_with(FORGETFUL, model, tmp_path)
    conversation = Conversation(chat, "Q", follow)
    conversation.advance(Response("hm</think>4", [*chat.encode("hm</think>4"), 258]), "No<|end|>")
    expected = f"<|bos|><|start|>Q<|end|><|start|>{kept}<|end|><|start|>No<|end|><|end|><|start|>"
    assert chat.decode(conversation.tokens, special=True) == expected
    assert (conversation.tokens.count(256), conversation.tokens.count(258)) == (1, 3)


NUMBERED = "{% for m in messages %}<|start|>{{ m.content }}<|end|>Round {{ loop.index }}{% endfor %}<|start|>"


@pytest.mark.parametrize(("template", "whole_renders"), [(FORGETFUL, 1), (NUMBERED, 2)], ids=["usual", "numbered"])
def test_a_turn_renders_the_whole_conversation_once_unless_the_template_counts(
    template, whole_renders, model, tmp_path
):
    chat = chat_with(template, model, tmp_path)
    conversation = Conversation(chat, "Q")
    for turn in range(5):
        with mock.patch.object(chat, "render", wraps=chat.render) as render:
            conversation.advance(Response(f"A{turn}", [*chat.encode(f"A{turn}"), 258]), "More")
        assert chat.decode(conversation.tokens, special=True) == chat.render(conversation.messages)
    assert sum(len(call.args[0]) > 3 for call in render.call_args_list) == whole_renders


def test_trimming_is_no_rewrite_and_template_arguments_arrive(model, tmp_path):
    chat = chat_with(FORGETFUL, model, tmp_path)
    conversation = Conversation(chat, "Q")
    conversation.advance(Response(" 4\n", chat.encode(" 4\n")), "No")
    assert " 4\n<|end|>" in chat.decode(conversation.tokens, special=True)
    assert Conversation(
        chat_with(FORGETFUL, model, tmp_path, chat_template_args={"enable_thinking": False}), "Q"
    ).text.endswith("</think>")
