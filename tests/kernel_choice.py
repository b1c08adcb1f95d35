"""A process reads REF3D_KERNELS once, so a test that changes it must have it read again."""

import functools

from ref3d import kernels


def use_kernels(choice, monkeypatch):
    monkeypatch.setenv("REF3D_KERNELS", choice)
    unread = functools.cache(kernels.tuned_kernels_are_on.__wrapped__)
    monkeypatch.setattr(kernels, "tuned_kernels_are_on", unread)
