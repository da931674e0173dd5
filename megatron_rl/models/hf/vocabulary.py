"""Tells whether two models mean the same by a token id."""

import json
from pathlib import Path

from megatron_rl.runtime.errors import InputError


def require_same_vocabulary(other: Path, policy: Path) -> None:
    """Ids that only one of them has are allowed, as a chat model adds some to its base. It needs tokenizer.json."""
    theirs = _tokens(other)
    ours = _tokens(policy)
    for token_id in sorted(theirs.keys() & ours.keys()):
        if theirs[token_id] != ours[token_id]:
            raise InputError(
                f"its vocabulary differs from the policy's: id {token_id} is {theirs[token_id]!r} there and "
                f"{ours[token_id]!r} in model.path; use a model with the same tokenizer"
            )


def _tokens(folder: Path) -> dict[int, str]:
    file = folder / "tokenizer.json"
    if not file.exists():
        return {}
    try:
        tokenizer = json.loads(file.read_bytes())
        vocabulary = tokenizer["model"]["vocab"]  # a Unigram model lists its tokens with their scores
        pairs = vocabulary.items() if isinstance(vocabulary, dict) else ((t, i) for i, (t, _) in enumerate(vocabulary))
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", [])}
        return {token_id: token for token, token_id in pairs} | added
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}); download or copy it again") from None
