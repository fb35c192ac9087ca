"""Messages to tokens and back, over any sampler. Import from the submodules."""
