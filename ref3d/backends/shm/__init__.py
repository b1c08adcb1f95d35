"""The `shm` backend: a process for each rank, and messages through shared memory.

    caller --- keeper --- host --+-- rank 0 <--+
                                 +-- rank 1 <--+  each rank writes into the others' inboxes
                                 +-- rank 2 <--+

How bytes move:

    inbox.py       one rank's shared memory, and how it sleeps and is woken
    transport.py   sends and receives, over the inboxes

How ranks start and end:

    processes.py   the caller: starts the host, and collects the results
    host.py        the host: forks the ranks
    worker.py      a rank's process
    watch.py       the host again: looks for a death, a deadlock or the timeout
    parcel.py      the function and its arguments, on their way to the host
    lifetime.py    what each signal does to each process
    keeper.py      the keeper: ends whatever outlives the host

prints.py and logs.py bring what the ranks say to the caller.
"""
