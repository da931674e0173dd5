"""The policy for workers that die or hang."""

import asyncio

import psutil
import pytest

from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.pool import Limit, WorkerPool
from megatron_rl.runtime.workers import WorkerDied
from tests.helpers.support import ROOT
from tests.runtime.pooled import Troubled

pytestmark = pytest.mark.timeout(120)
LIMIT = Limit(1.0, "too slow")


@pytest.fixture
def file(tmp_path):
    """What each worker loads."""
    (tmp_path / "state").write_text("first")
    return tmp_path / "state"


@pytest.fixture
def with_pool(file, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")

    def run(scenario, calls_per_worker=1, **settings):
        async def started():
            pool = WorkerPool(Troubled, "the worker", lambda worker: worker.call(Troubled.load, file), **settings)
            try:
                assert await pool.start(1, calls_per_worker) == ["first"]
                await scenario(pool)
            finally:
                pool.close()

        before = psutil.Process().children()
        asyncio.run(started())
        assert psutil.Process().children() == before

    return run


@pytest.mark.parametrize(("trouble", "message"), [("exit", "the worker ended with exit code 3"), ("block", "too slow")])
def test_a_call_that_ends_its_worker_fails_and_the_next_gets_one_that_is_loaded_anew(trouble, message, with_pool, file):
    async def scenario(pool):
        file.write_text("second")
        with pytest.raises(RunError, match="no such thing"):
            await pool.call(Troubled.do, "raise")
        process, loaded = await pool.call(Troubled.do, "fine")
        assert loaded == "first"
        with pytest.raises(WorkerDied, match=message):
            await pool.call(Troubled.do, trouble)
        assert not psutil.pid_exists(process)
        assert (await pool.call(Troubled.do, "fine"))[1] == "second"

    with_pool(scenario, call_limit=LIMIT)


@pytest.mark.parametrize(("spares", "failed"), [(0, [True, True, True]), (1, [True, False, False])])
@pytest.mark.parametrize("trouble", ["exit", "block"])
def test_with_spares_only_the_guilty_call_fails(trouble, spares, failed, with_pool):
    async def scenario(pool):
        calls = [pool.call(Troubled.do, trouble), *(pool.call(Troubled.do, "fine", 0.2) for _ in range(2))]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert [isinstance(result, WorkerDied) for result in results] == failed
        if spares:  # one served both, and has ended since nothing else waits
            assert results[1] == results[2] and not psutil.pid_exists(results[1][0])

    with_pool(scenario, calls_per_worker=3, spares=spares, call_limit=LIMIT)


def test_a_job_may_forgo_its_second_try(with_pool):
    def refuse(error):
        raise LookupError(str(error))

    async def scenario(pool):
        with pytest.raises(LookupError, match="exit code 3"):
            await pool.run(lambda worker: worker.answer(worker.call(Troubled.do, "exit")), refuse)

    with_pool(scenario, calls_per_worker=2, spares=1)


def test_an_abandoned_call_keeps_its_place_and_its_limit(with_pool):
    async def scenario(pool):
        process, _ = await pool.call(Troubled.do, "fine")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.call(Troubled.do, "block"), 0.1)
        assert (await pool.call(Troubled.do, "fine"))[0] != process

    with_pool(scenario, call_limit=LIMIT)


def test_a_replacement_that_fails_to_load_counts_as_dead(with_pool, file):
    async def scenario(pool):
        pool.workers[0].kill()
        file.unlink()
        with pytest.raises(WorkerDied, match="FileNotFoundError"):
            await pool.call(Troubled.do, "fine")
        file.write_text("block")
        pool.load_limit = LIMIT
        with pytest.raises(WorkerDied, match="too slow"):
            await pool.call(Troubled.do, "fine")
        file.write_text("second")
        pool.load_limit = None
        assert (await pool.call(Troubled.do, "fine"))[1] == "second"

    with_pool(scenario)


def test_a_closed_pool_starts_no_worker_for_a_second_try(with_pool):
    async def scenario(pool):
        call = asyncio.create_task(pool.call(Troubled.do, "fine", 3600))
        await asyncio.sleep(0)
        pool.close()
        with pytest.raises(WorkerDied, match="has been stopped"):
            await call

    with_pool(scenario, calls_per_worker=2, spares=1)
