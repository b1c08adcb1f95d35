"""Ranks and the messages between them.

Communicator   the calls that a program makes        communicator.py
Link           one call's messages                   link.py; direct.py, algorithms.py
Endpoint       a rank's calls in progress            endpoint.py
Transport      bytes from one rank to another        transport.py; threads.py, shm.py, mail.py
    Device         the path of arrays on a GPU           devices.py, nccl.py
"""
