"""The GAN networks, weights and training loop that the generative attacks share."""
