"""Plays one episode of an environment, which a plain reward is too."""

from collections.abc import Callable

from megatron_rl.chat.conversation import Conversation
from megatron_rl.chat.messages import checked_feedback, checked_prompt
from megatron_rl.chat.tool_calls import tool_definitions
from megatron_rl.chat.tool_turns import advance_past_calls, advance_past_text
from megatron_rl.chat.tools import Tools
from megatron_rl.data.environment import Environment, Message, Messages, Outcome, Response
from megatron_rl.episodes.episode import checked_outcome, derive_seed
from megatron_rl.episodes.guarded_environment import EpisodeFailed, GuardedEnvironment
from megatron_rl.episodes.recorder import EpisodeRecorder


async def play_environment(
    make: Callable[[], Environment], limit_seconds: float | None, row_tools: Tools | None, recorder: EpisodeRecorder
) -> None:
    environment = GuardedEnvironment(make, limit_seconds)
    await environment.run(_play(environment, row_tools, recorder))


async def _play(environment: GuardedEnvironment, row_tools: Tools | None, recorder: EpisodeRecorder) -> None:
    settings = recorder.config.environment
    episode = recorder.episode
    parser = recorder.player.parser
    prompt, declared = await environment.start()
    if tools := tool_definitions(declared):
        parser.require_tools()
    prompt = checked_prompt(prompt, "the first prompt")
    tools = tools or row_tools
    conversation = Conversation(recorder.chat, prompt, settings.history == "template", tools)
    episode.transcript += conversation.messages
    while recorder.room(conversation) > 0:
        number = len(recorder.turns)
        sampled = await recorder.sample(conversation, number)
        message = None
        if tools and parser.supports_tools:
            text = recorder.text_to_parse(sampled)
            parsed = parser.parse(text, conversation.is_in_reasoning, tools, (recorder.seed, number))
            sampled = sampled.with_calls(parsed.calls)
            message = parsed.as_message()
        turn = recorder.record(sampled)
        episode.transcript.append({"role": "assistant", "content": sampled.response.text})
        outcome = checked_outcome(await environment.step(sampled.response))
        if outcome.reward is None:
            episode.skipped = True
            return
        turn.reward = float(outcome.reward)
        turn.keep = derive_seed(recorder.seed, number, "keep") / 2**31 < float(outcome.keep_probability)
        episode.take_notes(outcome)
        if outcome.done or len(recorder.turns) == settings.max_turns:
            return
        episode.transcript += _go_on(conversation, sampled.response, message, outcome)
    if not recorder.turns:
        context = recorder.player.context_tokens
        raise EpisodeFailed(f"its prompt of {len(conversation.tokens)} tokens fills the {context}-token context")
    recorder.run_out_of_context()


def _go_on(conversation: Conversation, response: Response, parsed: Message | None, outcome: Outcome) -> Messages:
    """Returns the feedback as messages."""
    if isinstance(outcome.feedback, str):
        (conversation.insert if outcome.inline else conversation.advance)(response, outcome.feedback)
        return [{"role": "tool" if outcome.inline else "user", "content": outcome.feedback}]
    feedback = checked_feedback(outcome.feedback)
    if parsed is None:
        conversation.advance(response, feedback)
    elif "tool_calls" in parsed:
        advance_past_calls(conversation, response, feedback, parsed)
    else:
        return advance_past_text(conversation, response, feedback)
    return feedback
