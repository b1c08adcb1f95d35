"""Run real layers with no data, and write down what they do. It is like PyTorch's meta device.

A rank's arrays come from a library, `xp`, and its messages go through a `comm`. Here both are
swapped for ones that compute nothing, and the layers, the ops and autograd run unchanged:

    ledger.py    what is written down: FLOPs, bytes through memory, bytes alive, messages
    arrays.py    an array that is only a shape and a dtype
    library.py   NumPy's functions, for such arrays
    kernels.py   what counts as one kernel, and the kinds of attention
    ranks.py     a mesh of which only one rank exists
"""
