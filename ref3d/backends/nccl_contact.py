"""The first transfer from one rank to another, for which NCCL blocks the host.

NCCL connects two ranks, in one direction, when it is first asked to. `ncclGroupEnd` then returns
only once the peer has called it too. A rank that waits in there is out of sight, so this would hang
with no error:

    rank 0   sendrecv       its group is not complete until rank 1 sends
    rank 1   recv, send     it is inside NCCL with its recv, waiting for rank 0

So the ranks wait for each other here first, where a deadlock is seen. A peer that is ready may
still be held up by its own new peers. The ranks therefore pass on what they hear, until each knows
that every rank is ready to which a chain of new connections leads.
"""

import pickle

from ref3d.comm.transport import Task, Transport

TAG = (0, 2**63 - 1)  # which no count of calls reaches

ADVICE = (
    "On NCCL, a rank's sends and receives up to its next wait form one group. The first time that "
    "two ranks talk, both groups must start together: use sendrecv on both sides, or start every "
    "isend and irecv before waiting for any."
)


def meet(transport: Transport, new_peers: set[int]) -> Task[None]:
    ready = {transport.rank}
    needed = ready | new_peers
    while new_peers:
        knew_all = ready == needed
        news = pickle.dumps((ready, needed))
        sending = [transport.send(peer, TAG, news) for peer in new_peers]
        arriving = {peer: transport.recv(peer, TAG) for peer in new_peers}
        yield [*sending, *arriving.values()]

        new_peers = set()
        for peer, request in arriving.items():
            their_ready, their_needed = pickle.loads(request.take())
            ready |= their_ready
            needed |= their_needed
            if not knew_all and their_ready != their_needed:  # or else both now know all
                new_peers.add(peer)
