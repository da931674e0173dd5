import pytest

from tests.helpers.endpoints import endpoint_of
from tests.helpers.stand_ins import answered
from tests.helpers.templates import REASONING_AND_TOOLS, with_template


@pytest.fixture
def changes(model, tmp_path):
    def with_environment(template=REASONING_AND_TOOLS, **environment):
        return {
            "model": {"path": with_template(model(), template, tmp_path / "model")},
            "reward": {"fn": None, "workers": None, "max_failure_rate": 1.0},
            "rollout": {"max_new_tokens": 160, "samples_per_prompt": 2},
            "environment": {"max_turns": 4} | environment,
        }

    return with_environment


@pytest.fixture
def talking(with_service, changes):
    """Runs `talk(ask, recorder, endpoint)` against servers that answer `reply(prompt, seed)`."""

    def run(reply, talk, **environment):
        async def scenario(service):
            async with endpoint_of(service) as parts:
                await talk(*parts)
                return parts[1]

        settings = changes(name="tests/helpers/agents.py:Searches", **environment)
        return with_service(answered(reply, scenario), settings, servers=1)

    return run
