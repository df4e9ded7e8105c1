"""Piecewise deterministic generative models (Bertazzi et al. 2024) on points of any dimension."""
