"""Pure `init` and `update` over a TrainState pytree, and the losses that they descend."""
