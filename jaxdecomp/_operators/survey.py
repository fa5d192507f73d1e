"""Pickles of format 1 look for `Status` here."""

from jaxdecomp._status import Status

__all__ = ["Status"]
