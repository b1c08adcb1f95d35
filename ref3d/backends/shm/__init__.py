"""The `shm` backend: a process for each rank, and messages through shared memory."""
