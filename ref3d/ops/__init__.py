"""The ops behind a tensor's methods. Importing this package registers them.

Each is a few lines of NumPy, a rule for which dims may be split, and its gradients right below.
Start with matmul.py, whose rule is all of tensor parallelism.
"""

from ref3d.ops import elementwise as elementwise
from ref3d.ops import matmul as matmul
from ref3d.ops import reductions as reductions
from ref3d.ops import views as views
