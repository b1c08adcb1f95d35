"""A state of `np.random` for each rank that is a thread, as each that is a process has.

Otherwise ranks that all call `np.random.seed(0)` would draw different numbers, from one stream.
The state is swapped when the turn passes. That takes longer than the rest of a turn's passing, so
it begins only once some rank has used `np.random`.
"""

import ctypes
from typing import Any

import numpy as np

TWISTER_BYTES = 625 * 4  # the Mersenne Twister's 624 words, and its place among them


class RandomStates:
    def __init__(self) -> None:
        self._random: Any = np.random  # whose stubs lack the functions for its bit generator
        self._callers = self._current()
        # A normal number may be in store, and drawing that one would not turn the twister.
        self._untouched = None if self._callers[1]["has_gauss"] else self._twister()
        self._ranks: dict[int | None, tuple[Any, Any]] = {}

    def swap(self, leaving: int | None, entering: int | None) -> None:
        """None stands for the caller of `launch`, whose state each rank starts from."""
        if not self._ranks and self._untouched and self._twister() == self._untouched:
            return
        if leaving is not None:
            self._ranks[leaving] = self._current()
        generator, state = self._ranks.get(entering, self._callers)
        self._random.set_bit_generator(generator)
        self._random.set_state(state)

    def _current(self) -> tuple[Any, Any]:
        return self._random.get_bit_generator(), self._random.get_state(legacy=False)

    def _twister(self) -> bytes | None:
        """The memory of the global generator, unless the user has put in another kind."""
        generator = self._random.get_bit_generator()
        if type(generator) is not np.random.MT19937:
            return None
        return ctypes.string_at(generator.ctypes.state_address, TWISTER_BYTES)
