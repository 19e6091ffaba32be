"""The thread pool leaves the rest of the process alone."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest
import torch

from gpyx.parallel.threads import share_chunks

CHUNKS = [slice(start, start + 1) for start in range(7)]
SHARES = [CHUNKS[index::3] for index in range(3)]
PATIENCE = 30


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_a_thread_that_first_uses_torch_meanwhile_gets_the_users_count():
    def work(chunks):
        with ThreadPoolExecutor(1) as newcomer:
            return torch.get_num_threads(), newcomer.submit(torch.get_num_threads).result()

    assert share_chunks(work, CHUNKS) == [(1, 3)] * 3
    assert torch.get_num_threads() == 3


def test_several_callers_work_at_once_and_get_their_shares_in_order():
    everyone = Barrier(4 * 3, timeout=PATIENCE)

    def work(chunks):
        everyone.wait()
        return list(chunks)

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(share_chunks, [work] * 4, [CHUNKS] * 4)) == [SHARES] * 4


def test_work_may_share_chunks_itself():
    assert share_chunks(lambda share: share_chunks(list, list(share))[0], CHUNKS) == SHARES


@pytest.mark.parametrize("failing", [0, 1])
def test_an_interrupt_ends_every_share_at_its_next_chunk(failing):
    chunks, done = [slice(start) for start in range(3000)], []

    def work(share):
        for chunk in share:
            if chunk == slice(failing):
                raise KeyboardInterrupt
            Event().wait(0.01)
            done.append(chunk)

    with pytest.raises(KeyboardInterrupt):
        share_chunks(work, chunks)
    assert len(done) < 500
    assert torch.get_num_threads() == 3


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_threads():
    share_chunks(list, CHUNKS)
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(share_chunks, (list, CHUNKS)).get(PATIENCE) == SHARES
