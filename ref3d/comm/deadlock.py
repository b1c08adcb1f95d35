"""Deadlock, told from what ranks wait for rather than from how long they have waited."""

from collections.abc import Collection, Mapping

from ref3d.comm.calls import decode, format_site, rank_table
from ref3d.comm.transport import Wait
from ref3d.errors import DeadlockError, LaunchTimeoutError
from ref3d.sharding.drawing import format_ranks


def find_deadlock(
    asleep: Mapping[int, list[Wait]], returned: Collection[int]
) -> DeadlockError | None:
    """The error for the ranks that can never wake, if there are any.

    Suspect every sleeper. Then clear each that has a call whose peers could all still act. A
    rank that is running, however slowly, is never a suspect, and so clears all who wait for it.
    """
    stuck = set(asleep)
    while cleared := {
        rank
        for rank in stuck
        for wait in asleep[rank]
        if not any(peer in stuck or peer in returned for peer in wait.peers)
    }:
        stuck -= cleared
    if not stuck:
        return None
    rows = {rank: _describe(asleep[rank][0]) for rank in stuck}
    awaited = {peer for rank in stuck for peer in asleep[rank][0].peers}
    gone = dict.fromkeys(awaited.intersection(returned), "has already returned")
    advice = (
        "Every rank of a group must make each collective call, and every send needs its recv."
        if gone
        else "Call collectives in one order on all ranks. A send blocks until its recv, so use "
        "sendrecv or isend where ranks send to each other."
    )
    return DeadlockError(
        f"deadlock: these ranks can never go on.\n{rank_table(rows | gone)}\n{advice}"
    )


def timed_out(
    seconds: float, size: int, asleep: Mapping[int, list[Wait]], returned: Collection[int]
) -> LaunchTimeoutError:
    return LaunchTimeoutError(
        f"timeout: the ranks did not finish within {seconds:g} s.\n"
        f"{whereabouts([rank for rank in range(size) if rank not in returned], asleep)}\n"
        "If they are only slow, give launch a longer timeout, or None."
    )


def whereabouts(ranks: Collection[int], asleep: Mapping[int, list[Wait]]) -> str:
    return rank_table(
        {r: _describe(asleep[r][0]) if r in asleep else "is still running" for r in ranks}
    )


def _describe(wait: Wait) -> str:
    call = decode(wait.header)
    return f"waits for {format_ranks(wait.peers)} in {call}\nat {format_site(call.site)}"
