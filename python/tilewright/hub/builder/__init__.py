"""Packs this library as Hub kernels. One binary serves every variant, as GPU code is compiled where it runs."""
