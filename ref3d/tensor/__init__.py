"""`ParallelTensor`: one global array, held in pieces by the ranks of a mesh, with autograd.

mesh.py           the ranks, as a grid with named axes
tensor.py         the tensor; its arithmetic is looked up in library.py, which ops/ fills
redistribute.py   from one sharding to another; fused.py does it for many tensors at once
op.py             how an op runs: fit the operands to a rule, call a kernel, write to the tape
autograd.py       the tape, and why backward mirrors forward
random.py         random numbers that no layout changes
"""

from ref3d.tensor.mesh import Mesh as Mesh
from ref3d.tensor.tensor import ParallelTensor as ParallelTensor
