"""Where each element of a tensor lives. Pure geometry: nothing here communicates or computes."""
