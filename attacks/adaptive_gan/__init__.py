"""Adaptive GAN: a class-conditional generator, retrained until its images are adversarial for a classifier."""
