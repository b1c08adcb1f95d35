"""Dynamic loss scaling (Micikevicius et al. 2018).

float16 flushes gradients below 6e-8 to zero. So backward starts from a multiple of the loss, as
large as it can be without overflow, and the optimizer divides by it again.
"""

from dataclasses import dataclass, field, replace

from ref3d.errors import check_number, whole_number


@dataclass(frozen=True)
class LossScale:
    """Halves after an overflow, and doubles after `growth_interval` steps without one."""

    value: float = 2.0**16
    growth_interval: int = 2000
    good_steps: int = field(default=0, kw_only=True)  # since the value last changed

    def __post_init__(self) -> None:
        check_number("the loss scale", self.value, 2.0**-64)
        whole_number("growth_interval", self.growth_interval, 1)
        whole_number("good_steps", self.good_steps, 0)

    def _after(self, overflowed: bool) -> "LossScale":
        if overflowed:
            return replace(self, value=max(self.value / 2, 2.0**-24), good_steps=0)
        if self.good_steps + 1 < self.growth_interval:
            return replace(self, good_steps=self.good_steps + 1)
        return replace(self, value=self.value * 2, good_steps=0)
