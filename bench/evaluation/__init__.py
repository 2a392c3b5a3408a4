"""Plans jobs, runs attacks, and scores their images."""
