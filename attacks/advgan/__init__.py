"""AdvGAN and its bundled fits."""
