"""Ops of Firebrick's own, which a graph holds beside ATen's."""
