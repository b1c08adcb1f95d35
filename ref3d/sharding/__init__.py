"""How a tensor can lie on a mesh of ranks. All of it is geometry: nothing here communicates.

placements.py   Replicate, Shard and Partial: the three ways to lie along one axis
geometry.py     a `Sharding`, which has one for each axis, and the slice that a rank then holds
moves.py        which collectives turn one sharding into another
fusion.py       which of many tensors' collectives can share a message
rules.py        which shardings an op can work on; views.py is the same for slices and reshapes
"""
