"""Gymnasium environments and rollouts. Importing this package registers the risky tasks."""

import distirl_jax.environments  # noqa: F401
