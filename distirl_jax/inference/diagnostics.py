"""The keys of `Model.diagnostics`, which is plain data that JSON can store."""

from typing import Any, TypedDict

# A table, as a list for each column.
type Columns = dict[str, list[Any]]


class Convergence(TypedDict):
    """The evidence that an exact fit found the minimum. A value that is not finite is None."""

    bellman_residual: float | None
    gradient_norm: float | None
    start_loss_gap: float | None
    start_count: int
    iterations: int
    has_kinks: bool
    failed_checks: list[str]


class Diagnostics(TypedDict, total=False):
    """What a fit shows and how far to trust it. A model that `fit` did not make has no keys.

    A diagnostic that was skipped, or does not apply, is None or absent.
    """

    # What the data says about the reward's standard deviation.
    verdict: str
    has_spread: bool
    recorded_outcomes: int
    temperature_only: dict[str, Any] | None

    # How well the model fits.
    held_out: dict[str, Any] | None
    reward_fit: dict[str, Any] | None
    returns: dict[str, Any] | None
    seed_agreement: dict[str, float | None]
    groups: dict[str, dict[str, Any]]
    data: dict[str, list[str]]

    # With finite states and actions.
    cells: Columns | None
    num_cells: int
    choice_fit: Columns
    action_counts: Columns
    grid: Any
    coordinates: list[list[float] | None] | None
    untried_action_count: float

    # Of a model that was replanned from data.
    risk_frontier: Columns

    # Of an exact fit. Only the first two are present unless it converged.
    converged: bool
    convergence: Convergence
    bootstrap: dict[str, Any] | None
    log_likelihood: float
    outcome_log_likelihood: float
    parameter_count: int
    aic: float
    bic: float
    prior_scales: dict[str, float]
    choice_offset_scale: float | None

    # Of an exact fit with reward features.
    coefficients: Columns
    standard_errors: str
    feature_digests: dict[str, Any]
