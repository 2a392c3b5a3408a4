"""An attack that allocates its passes to the images that are nearest to being adversarial."""
